# The recipe of the bundled model, which was trained on DeepDRiD, IDRiD and HRF with one H100.
# Its networks are small enough to ship, and to sample and fine-tune on a CPU.
extends: cpu
name: starter
batch_size: 128

segmenter:
  crop_size: 192
  augmentation: {crop_scale: [0.75, 1.3], contrast_jitter: 0.3}
  reflex_probability: 0
  max_noise_std: 0.15
  schedule: {steps: 1319, batch_size: 16}
lesion_segmenter: {crop_size: 192, schedule: {steps: 1324, batch_size: 32}}
disc_finder: {schedule: {steps: 1044, batch_size: 64}}
upscaler: {crop_size: 128, schedule: {steps: 962, batch_size: 32}}
mask_autoencoder:
  shape: {latent_channels: 6, widths: [48, 64]}
  crop_size: 128
  schedule: {steps: 5397, batch_size: 64}
lesion_autoencoder: {crop_size: 128, schedule: {steps: 3589, batch_size: 64}}

autoencoder:
  shape: {widths: [64, 128], encoder_blocks: 2}
  crop_size: 128
  adversarial_weight: 0.5
  discriminator_width: 64
  schedule:
    {steps: 4101, batch_size: 64, learning_rate: 0.0015,
     learning_rate_overrides: {discriminator: 0.001}}

grader: {backbone: {stages: 3}, schedule: {steps: 1200, batch_size: 48}}

denoiser:
  shape: {widths: [96, 128, 160], attention_levels: 2}
  time_mean: 0.4
  time_std: 1.2
  cached_views: 80
  affine_probability: 0.7
  inpainting_probability: 0.25
  supersample: true
  schedule: {steps: 6057, batch_size: 384, warmup_steps: 100, ema_span: 0.05, compile: true}

student:
  passes: 2
  pair_passes: 2
  sampling_rounds: 64
  schedule:
    {steps: 985, batch_size: 64, learning_rate: 0.0004,
     learning_rate_overrides: {discriminator: 0.001}, warmup_steps: 20, ema_span: 0.05}

discriminator: {sampling_rounds: 5}

sampling: {steps: 16, shift: 1.5, guidance_interval: [0.25, 0.9]}
