"""DCI on a generative vision-language model, with a LoRA adapter."""
