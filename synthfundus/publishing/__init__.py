"""Export of sets and models, release checks, and upload to the Hugging Face Hub."""
