name: starter
size: 256
minutes: 60.0
seed: 0
precision: auto
pretrained: true
batch_size: 128
form: flat
match_sharpness: false
clearest: 0.9
device_noise: true
classes:
- no_dr
- mild
- moderate
- severe
- proliferative
validation_fraction: null
pairs:
  route: joint
  size: 512
  minutes: 15.0
  filters:
    agreement: 0.02
    density: 0.04
    connectivity: 0.04
    disc: 0.04
    mask_copies: 0.005
  clearest: 0.6
  clean_masks: true
  output_size: null
  splits: {}
sampling:
  solver: unipc
  steps: 16
  shift: 1.5
  guidance: 2.0
  guidance_interval:
  - 0.25
  - 0.9
  self_guidance: 0.6
  clip_sample: false
editing:
  inpaint: true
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
  clear_vessels: false
  max_fid: null
segmenter:
  schedule:
    steps: 1319
    epochs: null
    fewest_steps: 1
    most_epochs: null
    repeats: 1
    share: 12.0
    batch_size: 16
    accumulation_steps: 1
    compile: false
    optimizer: muon
    learning_rate: 0.004
    learning_rate_overrides: {}
    learning_rate_decay: true
    adam_beta2: 0.99
    weight_decay: 0.02
    warmup_steps: 20
    ema_span: 0.02
  shape:
    patch_size: 2
    widths:
    - 32
    - 48
    - 64
  crop_size: 192
  augmentation:
    max_rotation_degrees: 180.0
    crop_scale:
    - 0.75
    - 1.3
    color_jitter: 0.2
    contrast_jitter: 0.3
  downscale_probability: 0.2
  resample_probability: 0.25
  max_noise_std: 0.15
  dice_weight: 0.5
  reflex_probability: 0.0
lesion_segmenter:
  schedule:
    steps: 1324
    epochs: null
    fewest_steps: 1
    most_epochs: null
    repeats: 1
    share: 12.0
    batch_size: 32
    accumulation_steps: 1
    compile: false
    optimizer: muon
    learning_rate: 0.003
    learning_rate_overrides: {}
    learning_rate_decay: true
    adam_beta2: 0.99
    weight_decay: 0.02
    warmup_steps: 20
    ema_span: 0.04
  shape:
    patch_size: 2
    widths:
    - 32
    - 48
    - 64
    - 64
  crop_size: 192
  augmentation:
    max_rotation_degrees: 180.0
    crop_scale:
    - 0.8
    - 1.25
    color_jitter: 0.2
    contrast_jitter: 0.3
  downscale_probability: 0.0
  resample_probability: 0.3
  max_noise_std: 0.1
  dice_weight: 0.1
  reflex_probability: 0.0
  size: 512
  from_starter: false
disc_finder:
  schedule:
    steps: 1044
    epochs: null
    fewest_steps: 1
    most_epochs: null
    repeats: 1
    share: 3.0
    batch_size: 64
    accumulation_steps: 1
    compile: false
    optimizer: muon
    learning_rate: 0.004
    learning_rate_overrides: {}
    learning_rate_decay: true
    adam_beta2: 0.99
    weight_decay: 0.02
    warmup_steps: 20
    ema_span: 0.02
  shape:
    patch_size: 2
    widths:
    - 24
    - 32
    - 48
upscaler:
  schedule:
    steps: 962
    epochs: null
    fewest_steps: 1
    most_epochs: null
    repeats: 1
    share: 7.0
    batch_size: 32
    accumulation_steps: 1
    compile: false
    optimizer: muon
    learning_rate: 0.002
    learning_rate_overrides: {}
    learning_rate_decay: true
    adam_beta2: 0.99
    weight_decay: 0.02
    warmup_steps: 20
    ema_span: 0.02
  shape:
    kind: plain
    width: 32
    blocks: 2
  crop_size: 128
  pixel_weight: 10.0
  ssim_weight: 1.0
  mask_weight: 0.5
  perceptual: null
  perceptual_weight: 1.0
  discriminator: null
  adversarial_weight: 0.005
mask_upscaler: null
mask_autoencoder:
  schedule:
    steps: 5397
    epochs: null
    fewest_steps: 1
    most_epochs: null
    repeats: 1
    share: 2.0
    batch_size: 64
    accumulation_steps: 1
    compile: false
    optimizer: muon
    learning_rate: 0.002
    learning_rate_overrides: {}
    learning_rate_decay: true
    adam_beta2: 0.99
    weight_decay: 0.02
    warmup_steps: 20
    ema_span: 0.02
  shape:
    kind: plain
    latent_channels: 6
    patch_size: 4
    widths:
    - 48
    - 64
    encoder_blocks: 1
    decoder_blocks: 1
  crop_size: 128
  pixel_loss: mse
  latent_noise: 0.1
  latent_weight: 0.01
lesion_autoencoder:
  schedule:
    steps: 3589
    epochs: null
    fewest_steps: 1
    most_epochs: null
    repeats: 1
    share: 2.0
    batch_size: 64
    accumulation_steps: 1
    compile: false
    optimizer: muon
    learning_rate: 0.002
    learning_rate_overrides: {}
    learning_rate_decay: true
    adam_beta2: 0.99
    weight_decay: 0.02
    warmup_steps: 20
    ema_span: 0.02
  shape:
    kind: plain
    latent_channels: 3
    patch_size: 4
    widths:
    - 32
    - 32
    encoder_blocks: 1
    decoder_blocks: 1
  crop_size: 128
  pixel_loss: mse
  latent_noise: 0.1
  latent_weight: 0.001
autoencoder:
  schedule:
    steps: 4101
    epochs: null
    fewest_steps: 1
    most_epochs: null
    repeats: 1
    share: 18.0
    batch_size: 64
    accumulation_steps: 1
    compile: false
    optimizer: muon
    learning_rate: 0.0015
    learning_rate_overrides:
      discriminator: 0.001
    learning_rate_decay: true
    adam_beta2: 0.99
    weight_decay: 0.01
    warmup_steps: 30
    ema_span: 0.02
  shape:
    kind: plain
    latent_channels: 12
    patch_size: 4
    widths:
    - 64
    - 128
    encoder_blocks: 2
    decoder_blocks: 2
  crop_size: 128
  pixel_loss: mse
  latent_noise: 0.1
  latent_weight: 0.02
  perceptual:
    name: resnet18.a1_in1k
    stages: 3
  perceptual_weight: 0.4
  texture_weight: 4.0
  adversarial_weight: 0.5
  discriminator_width: 64
grader:
  schedule:
    steps: 1200
    epochs: null
    fewest_steps: 1
    most_epochs: null
    repeats: 1
    share: 7.0
    batch_size: 48
    accumulation_steps: 1
    compile: false
    optimizer: muon
    learning_rate: 0.002
    learning_rate_overrides: {}
    learning_rate_decay: true
    adam_beta2: 0.99
    weight_decay: 0.05
    warmup_steps: 20
    ema_span: 0.05
  backbone:
    name: resnet18.a1_in1k
    stages: 3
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
    steps: null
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
    warmup_steps: 20
    ema_span: 0.05
  shape:
    backbone:
      name: resnet18.a1_in1k
      stages: 4
    width: 128
    projection_dim: 64
  temperature: 0.1
  augmentation:
    max_rotation_degrees: 180.0
    crop_scale:
    - 0.87
    - 1.15
    color_jitter: 0.0
    contrast_jitter: 0.2
mask_denoiser:
  schedule:
    steps: null
    epochs: null
    fewest_steps: 1
    most_epochs: null
    repeats: 1
    share: 81.0
    batch_size: 32
    accumulation_steps: 1
    compile: false
    optimizer: muon
    learning_rate: 0.002
    learning_rate_overrides: {}
    learning_rate_decay: true
    adam_beta2: 0.99
    weight_decay: 0.05
    warmup_steps: 60
    ema_span: 0.04
  shape:
    kind: unet
    widths:
    - 64
    - 128
    - 192
    blocks: 2
    attention_levels: 1
    embedding_dim: 128
    shallow_head: true
  objective: flow
  l1_weight: 0.0
  time_mean: 0.3
  time_std: 1.1
  grade: equidistant
  grade_dropout: 0.15
  margin_penalty: 0.0001
  balance: 0.5
denoiser:
  schedule:
    steps: 6057
    epochs: null
    fewest_steps: 1
    most_epochs: null
    repeats: 1
    share: 81.0
    batch_size: 384
    accumulation_steps: 1
    compile: true
    optimizer: muon
    learning_rate: 0.002
    learning_rate_overrides: {}
    learning_rate_decay: true
    adam_beta2: 0.99
    weight_decay: 0.05
    warmup_steps: 100
    ema_span: 0.05
  shape:
    kind: unet
    widths:
    - 96
    - 128
    - 160
    blocks: 2
    attention_levels: 2
    embedding_dim: 128
    shallow_head: true
  objective: flow
  l1_weight: 0.0
  time_mean: 0.4
  time_std: 1.2
  grade: equidistant
  grade_dropout: 0.15
  margin_penalty: 0.0001
  balance: 0.5
  structure: false
  structure_dropout: 0.1
  full_width_images: null
  cache_latents: true
  cached_views: 80
  max_rotation_degrees: 12.0
  reorientation_probability: 0.5
  affine_probability: 0.7
  context: true
  inpainting_probability: 0.25
  supersample: true
  color_jitter: 0.0
student:
  schedule:
    steps: 985
    epochs: null
    fewest_steps: 1
    most_epochs: null
    repeats: 1
    share: 20.0
    batch_size: 64
    accumulation_steps: 1
    compile: false
    optimizer: muon
    learning_rate: 0.0004
    learning_rate_overrides:
      discriminator: 0.001
    learning_rate_decay: true
    adam_beta2: 0.99
    weight_decay: 0.0
    warmup_steps: 20
    ema_span: 0.05
  passes: 2
  pair_passes: 2
  minutes: 12.0
  sampling_rounds: 64
  discriminator_width: 64
  adversarial_weight: 0.3
  feature_adversarial_weight: 0.7
discriminator:
  schedule:
    steps: 300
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
  width: 64
  sampling_rounds: 5
image_critic: null
mask_critic: null
