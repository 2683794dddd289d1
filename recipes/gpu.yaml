# The default with CUDA: about 8 A100-hours for 127,000 photographs. With fewer, the denoiser is
# narrower. Its counts are fixed, so more GPUs finish sooner. It has not run at full size.
extends: cpu
name: gpu
batch_size: 128

autoencoder:
  shape: {widths: [128, 256], encoder_blocks: 2, decoder_blocks: 4}
  crop_size: 128
  adversarial_weight: 0.5
  discriminator_width: 64
  schedule: {steps: 15000, batch_size: 64, learning_rate: 0.001, warmup_steps: 200, compile: true}

grader:
  schedule: &brief_schedule
    {epochs: 10, fewest_steps: 400, batch_size: 64, learning_rate: 0.001, warmup_steps: 100}

structure: {schedule: *brief_schedule}

denoiser:
  shape: &unet {widths: [256, 512, 768], blocks: 3, attention_levels: 2, embedding_dim: 512}
  full_width_images: 125000
  cached_views: 16
  affine_probability: 0.7
  inpainting_probability: 0.25
  supersample: true
  schedule: &denoiser_schedule
    {epochs: 120, fewest_steps: 12000, batch_size: 256, learning_rate: 0.0006, warmup_steps: 200,
     compile: true}

student:
  passes: 2
  pair_passes: 2
  sampling_rounds: 200
  schedule: {steps: 3000, batch_size: 64, learning_rate: 0.0003, warmup_steps: 20, compile: true}

discriminator: {sampling_rounds: 32}

sampling: {steps: 16, shift: 1.5, guidance_interval: [0.25, 0.9]}

segmenter:
  shape: {widths: [48, 96, 192]}
  crop_size: 256
  schedule: &short_schedule {steps: 4000, batch_size: 16}
disc_finder: {schedule: *short_schedule}
upscaler: {shape: {width: 64, blocks: 6}, crop_size: 192, schedule: *short_schedule}
mask_autoencoder:
  shape: {latent_channels: 6, widths: [64, 128], decoder_blocks: 2}
  crop_size: 128
  schedule: *short_schedule
lesion_segmenter: {crop_size: 192, schedule: *short_schedule}
lesion_autoencoder: {crop_size: 128, schedule: *short_schedule}
mask_denoiser: {shape: *unet, schedule: *denoiser_schedule}
