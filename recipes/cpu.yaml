# The default without a GPU: 256-px images from an hour on two cores, and then distilled.
name: cpu
size: 256
minutes: 60
pretrained: true
match_sharpness: false
clearest: 0.9
device_noise: true
batch_size: 16

autoencoder:
  shape: {latent_channels: 12, patch_size: 4, widths: [64, 96], encoder_blocks: 1, decoder_blocks: 2}
  crop_size: 64
  latent_noise: 0.1
  latent_weight: 0.02
  perceptual: {name: resnet18.a1_in1k, stages: 3}
  perceptual_weight: 0.4
  texture_weight: 4
  adversarial_weight: 0.4
  schedule:
    {share: 18, batch_size: 16, optimizer: muon, learning_rate: 0.002, weight_decay: 0.01,
     warmup_steps: 30, ema_span: 0.02}

grader:
  backbone: {name: resnet18.a1_in1k, stages: 4}
  schedule:
    {share: 7, batch_size: 16, optimizer: muon, learning_rate: 0.002, weight_decay: 0.05,
     warmup_steps: 20, ema_span: 0.05}

# Trained only with `denoiser.structure: true`.
structure:
  shape: {backbone: {name: resnet18.a1_in1k, stages: 4}, width: 128, projection_dim: 64}
  temperature: 0.1
  augmentation: {crop_scale: [0.87, 1.15]}
  schedule:
    {share: 7, batch_size: 16, optimizer: muon, learning_rate: 0.002, weight_decay: 0.05,
     warmup_steps: 20, ema_span: 0.05}

denoiser:
  # The mask denoiser shares these settings.
  <<: &denoiser
    shape:
      {widths: [64, 128, 192], blocks: 2, attention_levels: 1, embedding_dim: 128,
       shallow_head: true}
    balance: 0.5
    grade_dropout: 0.15
    time_mean: 0.3
    time_std: 1.1
    schedule:
      {share: 81, batch_size: 32, optimizer: muon, learning_rate: 0.002, weight_decay: 0.05,
       warmup_steps: 60, ema_span: 0.04}
  max_rotation_degrees: 12
  reorientation_probability: 0.5
  context: true
  inpainting_probability: 0.15

editing: {inpaint: true}

student:
  passes: 3
  pair_passes: 3
  minutes: 12
  discriminator_width: 64
  adversarial_weight: 0.3
  feature_adversarial_weight: 0.7
  schedule:
    {share: 20, batch_size: 8, optimizer: muon, learning_rate: 0.0007, weight_decay: 0,
     learning_rate_overrides: {discriminator: 0.002}, warmup_steps: 5, ema_span: 0.04}

discriminator:
  width: 64
  schedule:
    {share: 2, steps: 300, batch_size: 64, optimizer: adamw, learning_rate: 0.002,
     weight_decay: 0.1, warmup_steps: 10, ema_span: 0.1}

sampling:
  {solver: unipc, steps: 10, shift: 1.3, guidance: 2, guidance_interval: [0.25, 0.85],
   self_guidance: 0.6}

filters:
  {grade: 0.15, discriminator: 0.01, distance: 0.01, copies: 0.005, least_real: 0.1, one_disc: true,
   clear_vessels: false}

# The rest applies only to data with vessel masks.
pairs:
  route: joint
  size: 512
  minutes: 15
  clearest: 0.6
  clean_masks: true
  filters: {agreement: 0.02, density: 0.04, connectivity: 0.04, disc: 0.04, mask_copies: 0.005}

segmenter:
  shape: {patch_size: 2, widths: [32, 48, 64]}
  crop_size: 128
  augmentation: {crop_scale: [0.5, 1.25], color_jitter: 0.2, contrast_jitter: 0.4}
  reflex_probability: 0.4
  downscale_probability: 0.2
  resample_probability: 0.25
  max_noise_std: 0.4
  dice_weight: 0.5
  schedule: &pair_schedule
    {share: 12, batch_size: 8, optimizer: muon, learning_rate: 0.004, weight_decay: 0.02,
     warmup_steps: 20, ema_span: 0.02}

disc_finder:
  shape: {patch_size: 2, widths: [24, 32, 48]}
  schedule: {<<: *pair_schedule, share: 3, batch_size: 16}

upscaler:
  shape: {kind: plain, width: 32, blocks: 2}
  crop_size: 96
  pixel_weight: 10
  ssim_weight: 1
  mask_weight: 0.5
  schedule: {<<: *pair_schedule, share: 7, learning_rate: 0.002}

mask_autoencoder: &mask_autoencoder
  shape: {latent_channels: 4, patch_size: 4, widths: [32, 64], encoder_blocks: 1, decoder_blocks: 1}
  crop_size: 64
  latent_noise: 0.1
  schedule: {<<: *pair_schedule, share: 2, batch_size: 16, learning_rate: 0.002}

# Trained only with `pairs.route: cascade`.
mask_denoiser: *denoiser

# These two apply only to data with lesion masks.
lesion_segmenter:
  size: 512
  shape: {patch_size: 2, widths: [32, 48, 64, 64]}
  crop_size: 128
  augmentation: {crop_scale: [0.8, 1.25], color_jitter: 0.2, contrast_jitter: 0.3}
  downscale_probability: 0
  resample_probability: 0.3
  max_noise_std: 0.1
  dice_weight: 0.1
  schedule: {<<: *pair_schedule, learning_rate: 0.003, ema_span: 0.04}

lesion_autoencoder:
  <<: *mask_autoencoder
  shape: {latent_channels: 3, patch_size: 4, widths: [32, 32], encoder_blocks: 1, decoder_blocks: 1}
  latent_weight: 0.001

# The overrides that --shrink applies.
shrunk:
  pairs: {size: 128, minutes: 0}
  segmenter:
    shape: {widths: [24, 24]}
    crop_size: 48
    # A few steps cannot learn the strong augmentation.
    augmentation: {crop_scale: [0.75, 1.3], contrast_jitter: 0.3}
    reflex_probability: 0
    max_noise_std: 0.1
    schedule: &short_schedule {steps: 60, warmup_steps: 5}
  disc_finder: {shape: {widths: [8, 16, 24]}, schedule: *short_schedule}
  upscaler: {shape: {width: 8, blocks: 1}, crop_size: 32, schedule: *short_schedule}
  mask_autoencoder: {shape: {widths: [24, 32]}, crop_size: 32, schedule: *short_schedule}
  lesion_segmenter: {size: 128, shape: {widths: [24, 24]}, crop_size: 48, schedule: *short_schedule}
  lesion_autoencoder: {shape: {widths: [24, 32]}, crop_size: 32, schedule: *short_schedule}
  mask_denoiser:
    shape: {widths: [24, 32], blocks: 1, embedding_dim: 32}
    schedule: {steps: 60, batch_size: 16, warmup_steps: 5}
  size: 64
  minutes: 1
  pretrained: false
  autoencoder:
    shape: {latent_channels: 4, widths: [24, 32], decoder_blocks: 1}
    crop_size: 32
    schedule: {steps: 60, warmup_steps: 5}
  grader:
    backbone: {name: resnet10t, stages: 2}
    schedule: {steps: 60, warmup_steps: 5}
  structure:
    shape: {backbone: {name: resnet10t, stages: 2}, width: 32, projection_dim: 16}
    schedule: {steps: 60, warmup_steps: 5}
  denoiser:
    shape: {widths: [24, 32], blocks: 1, embedding_dim: 32}
    cached_views: 3
    schedule: {steps: 60, batch_size: 16, warmup_steps: 5}
  student: {minutes: 0, sampling_rounds: 4, discriminator_width: 8, schedule: {steps: 20}}
  discriminator:
    width: 16
    sampling_rounds: 3
    schedule: {steps: 40}
  # These tiny networks need stronger guidance, and the corrections for it.
  sampling: {steps: 4, guidance: 3.5, self_guidance: 0.7}
  match_sharpness: true
  filters: {clear_vessels: true}
