# "Denoising Diffusion Probabilistic Model for Retinal Image Generation and Segmentation" at full
# size. It has not yet run on a GPU. The paper gives no counts of epochs or steps; these are ours.
name: paper-retree
size: 64
minutes: 60  # Unused, since every count is fixed.
pretrained: true
batch_size: 32
form: raw

autoencoder: null
grader: null
discriminator: null

pairs:
  route: cascade
  size: 512
  output_size: 512
  minutes: 0
  splits: {train: 28800, validation: 200, test: 1000}
  # The paper's only filters are its two critics.
  filters: {agreement: null, density: null, connectivity: null, disc: null, mask_copies: 0.005}

segmenter:
  shape: {patch_size: 1, widths: [64, 128, 256, 512, 1024]}
  crop_size: 512
  augmentation: {contrast_jitter: 0}
  downscale_probability: 0
  resample_probability: 0
  max_noise_std: 0
  dice_weight: 0
  schedule:
    # The paper's optimizer, batch size and learning rate, for every network.
    <<: &base_schedule
      {share: 1, batch_size: 32, optimizer: adamw, learning_rate: 1.0e-5,
       learning_rate_decay: false, adam_beta2: 0.999, weight_decay: 0, warmup_steps: 1, ema_span: 0}
    steps: 10000
    accumulation_steps: 8

mask_denoiser: &ddpm
  shape: {kind: retree, width: 128, head_dim: 64}
  objective: cosine
  l1_weight: 1
  grade_dropout: 0
  schedule: {<<: *base_schedule, epochs: 100, repeats: 5, share: 10}

denoiser: {<<: *ddpm, cached_views: 2, max_rotation_degrees: 0}

upscaler: &esrgan
  shape: {kind: rrdb, width: 64, blocks: 23}
  crop_size: 128
  pixel_weight: 1.0e-2
  ssim_weight: 1
  perceptual: {name: vgg19.tv_in1k, stages: 5}
  perceptual_weight: 1
  discriminator: &critic {width: 64, head_dim: 64}
  adversarial_weight: 5.0e-3
  schedule: {<<: *base_schedule, steps: 50000, share: 5}

mask_upscaler: {<<: *esrgan, perceptual: null, mask_weight: 1}

image_critic: &critic_filter
  shape: *critic
  sample_count: 10000
  threshold: 0.8
  schedule: {<<: *base_schedule, epochs: 2}

mask_critic: *critic_filter

sampling:
  {solver: ddpm, steps: 1000, shift: 1, guidance: 1, guidance_interval: [0, 1], clip_sample: true}

filters: {grade: 0, discriminator: 0, distance: 0, copies: 0.005, least_real: 0}

# The overrides that --shrink applies.
shrunk:
  size: 32
  pretrained: false
  pairs: {size: 128, output_size: 128, splits: {train: 144, validation: 1, test: 5}}
  segmenter:
    shape: {widths: [8, 16]}
    crop_size: 64
    schedule: {steps: 60, batch_size: 4, accumulation_steps: 1, learning_rate: 5.0e-3}
  denoiser: &small_denoiser
    shape: {width: 4, head_dim: 4}
    schedule: {epochs: 2, batch_size: 16, learning_rate: 1.0e-3}
  mask_denoiser: *small_denoiser
  upscaler: &small_upscaler
    shape: {width: 8, blocks: 1}
    crop_size: 32
    discriminator: &small {width: 4, head_dim: 4}
    schedule: {steps: 8, batch_size: 4, learning_rate: 1.0e-3}
  mask_upscaler: *small_upscaler
  # After so few steps, the critics predict about 0.5 for every sample.
  image_critic: &small_critic
    {shape: *small, sample_count: 16, threshold: 0.2, schedule: {steps: 4}}
  mask_critic: *small_critic
  sampling: {steps: 4}
