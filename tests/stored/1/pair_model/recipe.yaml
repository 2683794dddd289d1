name: smoke
size: 64
minutes: 1.0
seed: 0
precision: auto
pretrained: false
batch_size: 16
autoencoder:
  shape:
    latent_channels: 4
    patch: 4
    widths:
    - 24
    - 32
    encoder_blocks: 1
    decoder_blocks: 1
  schedule:
    steps: 8
    share: 10.0
    batch_size: 16
    optimiser: muon
    learning_rate: 0.002
    weight_decay: 0.01
    warmup_steps: 5
    ema_span: 0.02
  crop: 32
  latent_noise: 0.1
  perceptual:
    name: resnet18.a1_in1k
    stages: 3
  perceptual_weight: 0.4
  texture_weight: 4.0
grader:
  backbone:
    name: resnet10t
    stages: 2
  schedule:
    steps: 8
    share: 7.0
    batch_size: 16
    optimiser: muon
    learning_rate: 0.002
    weight_decay: 0.05
    warmup_steps: 5
    ema_span: 0.05
structure:
  shape:
    backbone:
      name: resnet10t
      stages: 2
    width: 32
    projection_width: 16
  temperature: 0.1
  augmentation:
    most_degrees: 180.0
    crop:
    - 0.87
    - 1.15
    colour: 0.0
    haze: 0.2
  schedule:
    steps: 60
    share: 7.0
    batch_size: 16
    optimiser: muon
    learning_rate: 0.002
    weight_decay: 0.05
    warmup_steps: 5
    ema_span: 0.05
denoiser:
  shape:
    widths:
    - 24
    - 32
    blocks: 1
    attention_levels: 1
    condition_width: 32
    shallow_head: true
  schedule:
    steps: 8
    share: 81.0
    batch_size: 16
    optimiser: muon
    learning_rate: 0.002
    weight_decay: 0.05
    warmup_steps: 5
    ema_span: 0.04
  time_mean: 0.3
  time_std: 1.1
  grade_dropout: 0.15
  views: 3
  most_degrees: 12.0
  turned: 0.5
  balance: 0.5
student:
  passes: 3
  pair_passes: 3
  minutes: 0.0
  rounds: 4
  critic_width: 8
  adversarial_weight: 0.02
  feature_weight: 0.2
  schedule:
    steps: 8
    share: 20.0
    batch_size: 8
    optimiser: muon
    learning_rate: 0.0007
    learning_rates:
      critic: 0.002
    weight_decay: 0.0
    warmup_steps: 5
    ema_span: 0.04
discriminator:
  width: 16
  schedule:
    steps: 8
    share: 2.0
    batch_size: 64
    optimiser: adamw
    learning_rate: 0.002
    weight_decay: 0.1
    warmup_steps: 10
    ema_span: 0.1
  rounds: 3
sampling:
  solver: unipc
  steps: 4
  shift: 1.3
  guidance: 3.5
  guidance_interval:
  - 0.25
  - 0.85
  self_guidance: 0.7
filters:
  grade: 0.15
  discriminator: 0.01
  distance: 0.01
  copies: 0.005
  least_real: 0.1
  one_disc: true
pairs:
  route: joint
  size: 128
  minutes: 0.0
  filters:
    agreement: 0.02
    density: 0.04
    connectivity: 0.04
    disc: 0.04
    mask_copies: 0.005
  clearest: 0.6
segmenter:
  shape:
    patch: 2
    widths:
    - 24
    - 24
  crop: 48
  augmentation:
    most_degrees: 180.0
    crop:
    - 0.75
    - 1.3
    colour: 0.2
    haze: 0.3
  halved: 0.2
  softened: 0.25
  noise: 0.15
  dice_weight: 0.5
  schedule:
    steps: 8
    share: 12.0
    batch_size: 8
    optimiser: muon
    learning_rate: 0.004
    weight_decay: 0.02
    warmup_steps: 5
    ema_span: 0.02
disc_finder:
  shape:
    patch: 2
    widths:
    - 8
    - 16
    - 24
  schedule:
    steps: 8
    share: 3.0
    batch_size: 16
    optimiser: muon
    learning_rate: 0.004
    weight_decay: 0.02
    warmup_steps: 5
    ema_span: 0.02
mask_autoencoder:
  shape:
    latent_channels: 4
    patch: 4
    widths:
    - 24
    - 32
    encoder_blocks: 1
    decoder_blocks: 1
  schedule:
    steps: 8
    share: 2.0
    batch_size: 16
    optimiser: muon
    learning_rate: 0.002
    weight_decay: 0.02
    warmup_steps: 5
    ema_span: 0.02
  crop: 32
  latent_noise: 0.1
  perceptual:
    name: resnet18.a1_in1k
    stages: 3
  perceptual_weight: 0.0
  texture_weight: 0.0
mask_denoiser:
  shape:
    widths:
    - 24
    - 32
    blocks: 1
    attention_levels: 1
    condition_width: 32
    shallow_head: true
  schedule:
    steps: 60
    share: 81.0
    batch_size: 16
    optimiser: muon
    learning_rate: 0.002
    weight_decay: 0.05
    warmup_steps: 5
    ema_span: 0.04
  time_mean: 0.3
  time_std: 1.1
  grade_dropout: 0.15
  views: null
  most_degrees: 12.0
  turned: 0.5
  balance: 0.5
upscaler:
  shape:
    kind: plain
    width: 8
    blocks: 1
  crop: 32
  pixel_weight: 10.0
  ssim_weight: 1.0
  mask_weight: 0.5
  perceptual: null
  perceptual_weight: 1.0
  critic: null
  adversarial_weight: 0.005
  schedule:
    steps: 8
    share: 7.0
    batch_size: 8
    optimiser: muon
    learning_rate: 0.002
    weight_decay: 0.02
    warmup_steps: 5
    ema_span: 0.02
