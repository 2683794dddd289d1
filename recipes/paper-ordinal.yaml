# "Ordinal Diffusion Models for Color Fundus Images" at full size: equidistant margins, and no
# structure. It has not yet run on a GPU.
name: paper-ordinal
size: 256
minutes: 60  # Unused, since every count is fixed.
pretrained: true
batch_size: 16
form: raw
validation_fraction: 0.1

autoencoder:
  shape: {kind: vae, latent_channels: 4, widths: [128, 256, 512], blocks: 2, norm_groups: 32}
  crop_size: 256
  pixel_loss: l1
  latent_noise: 1
  latent_weight: 2.5e-4
  perceptual: {name: vgg16.tv_in1k, stages: 4}
  perceptual_weight: 0.25
  texture_weight: 0
  schedule: &base_schedule
    {epochs: 100, share: 25, batch_size: 16, optimizer: adamw, learning_rate: 1.0e-5,
     learning_rate_decay: false, adam_beta2: 0.999, weight_decay: 0, warmup_steps: 1, ema_span: 0}

grader:
  backbone: &resnet {name: resnet50.a1_in1k, stages: 5}
  max_pool: false
  augmentation: &augmentation
    {max_rotation_degrees: 180, crop_scale: [0.87, 1.15], color_jitter: 0.2, contrast_jitter: 0}
  schedule:
    {<<: *base_schedule, epochs: 30, share: 4, batch_size: 128, learning_rate: 1.0e-3,
     weight_decay: 0.01}

structure:
  shape: {backbone: *resnet, width: 1024, projection_dim: 128}
  temperature: 0.1
  augmentation: *augmentation
  schedule: {<<: *base_schedule, share: 10, batch_size: 256, learning_rate: 1.0e-4}

denoiser:
  shape: {kind: dit, patch_size: 2, heads: 16, head_dim: 64, blocks: 24}
  objective: linear
  grade: equidistant
  grade_dropout: 0.1
  margin_penalty: 1.0e-4
  structure_dropout: 0.1
  cache_latents: false
  max_rotation_degrees: 12
  color_jitter: 0.1
  schedule:
    {<<: *base_schedule, epochs: 35, share: 60, weight_decay: 0.01,
     learning_rate_overrides: {margins: 1.0e-3}}

sampling: {solver: ddim, steps: 100, shift: 1, guidance: 4, guidance_interval: [0, 1]}

editing:
  {steps: 100, guidance: 7, structure_guidance: 1.5, start: 0.5, anchored: false,
   max_latent_change: null}

# The paper filters nothing. These serve `generate` unless it is given --no-filter.
discriminator:
  width: 64
  sampling_rounds: 32
  schedule:
    {share: 1, steps: 300, batch_size: 64, optimizer: adamw, learning_rate: 0.002,
     weight_decay: 0.1, warmup_steps: 10, ema_span: 0.1}

filters: {grade: 0.15, discriminator: 0.01, distance: 0.01, copies: 0.005, least_real: 0.1}

# The overrides that --shrink applies.
shrunk:
  size: 32
  pretrained: false
  autoencoder:
    shape: {widths: [8, 16, 16], blocks: 1, norm_groups: 4}
    schedule: &brief_schedule {epochs: 0.5, batch_size: 8, learning_rate: 1.0e-3}
  grader:
    backbone: &small {name: resnet10t, stages: 2}
    schedule: *brief_schedule
  structure:
    shape: {backbone: *small, width: 16, projection_dim: 8}
    schedule: *brief_schedule
  denoiser:
    shape: {heads: 2, head_dim: 16, blocks: 2}
    schedule: *brief_schedule
  discriminator: {width: 16, sampling_rounds: 2, schedule: {steps: 10}}
  sampling: {steps: 4}
  editing: {steps: 4}
