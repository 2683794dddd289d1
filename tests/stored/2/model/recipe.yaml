name: smoke
size: 64
minutes: 1.0
seed: 0
precision: fp32
pretrained: false
batch_size: 16
form: flat
validation_fraction: null
pairs: null
sampling:
  solver: unipc
  steps: 4
  shift: 1.3
  guidance: 3.5
  guidance_interval:
  - 0.25
  - 0.85
  self_guidance: 0.7
  clip_sample: false
editing:
  steps: 16
  guidance: 12.0
  structure_guidance: 1.5
  guidance_interval:
  - 0.0
  - 1.0
  start: 0.9
  anchored: true
  max_latent_change: 1.4
filters:
  grade: 0.15
  discriminator: 0.01
  distance: 0.01
  copies: 0.005
  least_real: 0.1
  one_disc: true
  max_fid: null
segmenter: null
disc_finder: null
upscaler: null
mask_upscaler: null
mask_autoencoder: null
autoencoder:
  schedule:
    steps: 60
    epochs: null
    fewest_steps: 1
    most_epochs: null
    repeats: 1
    share: 10.0
    batch_size: 16
    accumulation_steps: 1
    compile: false
    optimizer: muon
    learning_rate: 0.002
    learning_rate_overrides: {}
    learning_rate_decay: true
    adam_beta2: 0.99
    weight_decay: 0.01
    warmup_steps: 5
    ema_span: 0.02
  shape:
    kind: plain
    latent_channels: 4
    patch_size: 4
    widths:
    - 8
    - 8
    encoder_blocks: 1
    decoder_blocks: 1
  crop_size: 32
  pixel_loss: mse
  latent_noise: 0.1
  latent_weight: 0.01
  perceptual:
    name: resnet18.a1_in1k
    stages: 3
  perceptual_weight: 0.4
  texture_weight: 4.0
grader:
  schedule:
    steps: 60
    epochs: null
    fewest_steps: 1
    most_epochs: null
    repeats: 1
    share: 7.0
    batch_size: 16
    accumulation_steps: 1
    compile: false
    optimizer: muon
    learning_rate: 0.002
    learning_rate_overrides: {}
    learning_rate_decay: true
    adam_beta2: 0.99
    weight_decay: 0.05
    warmup_steps: 5
    ema_span: 0.05
  backbone:
    name: resnet10t
    stages: 2
  max_pool: true
  augmentation:
    max_rotation_degrees: 180.0
    crop_scale:
    - 1.0
    - 1.0
    color_jitter: 0.0
    contrast_jitter: 0.2
structure:
  schedule:
    steps: 60
    epochs: null
    fewest_steps: 1
    most_epochs: null
    repeats: 1
    share: 7.0
    batch_size: 16
    accumulation_steps: 1
    compile: false
    optimizer: muon
    learning_rate: 0.002
    learning_rate_overrides: {}
    learning_rate_decay: true
    adam_beta2: 0.99
    weight_decay: 0.05
    warmup_steps: 5
    ema_span: 0.05
  shape:
    backbone:
      name: resnet10t
      stages: 2
    width: 32
    projection_dim: 16
  temperature: 0.1
  augmentation:
    max_rotation_degrees: 180.0
    crop_scale:
    - 0.87
    - 1.15
    color_jitter: 0.0
    contrast_jitter: 0.2
mask_denoiser: null
denoiser:
  schedule:
    steps: 60
    epochs: null
    fewest_steps: 1
    most_epochs: null
    repeats: 1
    share: 81.0
    batch_size: 16
    accumulation_steps: 1
    compile: false
    optimizer: muon
    learning_rate: 0.002
    learning_rate_overrides: {}
    learning_rate_decay: true
    adam_beta2: 0.99
    weight_decay: 0.05
    warmup_steps: 5
    ema_span: 0.04
  shape:
    kind: unet
    widths:
    - 8
    - 16
    blocks: 1
    attention_levels: 1
    embedding_dim: 8
    shallow_head: true
  objective: flow
  l1_weight: 0.0
  time_mean: 0.3
  time_std: 1.1
  grade: equidistant
  grade_dropout: 0.15
  margin_penalty: 0.0001
  structure: false
  structure_dropout: 0.1
  cache_latents: true
  cached_views: 3
  max_rotation_degrees: 12.0
  reorientation_probability: 0.5
  color_jitter: 0.0
  balance: 0.5
student:
  schedule:
    steps: 20
    epochs: null
    fewest_steps: 1
    most_epochs: null
    repeats: 1
    share: 20.0
    batch_size: 8
    accumulation_steps: 1
    compile: false
    optimizer: muon
    learning_rate: 0.0007
    learning_rate_overrides:
      discriminator: 0.002
    learning_rate_decay: true
    adam_beta2: 0.99
    weight_decay: 0.0
    warmup_steps: 5
    ema_span: 0.04
  passes: 3
  pair_passes: 3
  minutes: 0.0
  sampling_rounds: 4
  discriminator_width: 8
  adversarial_weight: 0.02
  feature_adversarial_weight: 0.2
discriminator:
  schedule:
    steps: 40
    epochs: null
    fewest_steps: 1
    most_epochs: null
    repeats: 1
    share: 2.0
    batch_size: 64
    accumulation_steps: 1
    compile: false
    optimizer: adamw
    learning_rate: 0.002
    learning_rate_overrides: {}
    learning_rate_decay: true
    adam_beta2: 0.99
    weight_decay: 0.1
    warmup_steps: 10
    ema_span: 0.1
  width: 16
  sampling_rounds: 3
image_critic: null
mask_critic: null
