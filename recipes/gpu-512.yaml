# `gpu` at 512 px. The autoencoders gain a level, so the denoiser keeps its latent resolution.
# It has not yet run on a GPU.
extends: gpu
name: gpu-512
size: 512
batch_size: 64

autoencoder:
  shape: {latent_channels: 16, widths: [128, 256, 256]}
  crop_size: 192

lesion_autoencoder: {shape: {latent_channels: 4, widths: [32, 32, 64]}, crop_size: 192}
mask_autoencoder: {shape: {latent_channels: 8, widths: [64, 128, 128]}, crop_size: 192}
