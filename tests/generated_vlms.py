"""Tiny vision-language models with random weights, saved with their own classes' processors."""

import tokenizers
import torch
import transformers
from generated_encoders import perturb_weights

IMAGE_SIZE = 32
TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
}
VISION = {
    "hidden_size": 24,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": IMAGE_SIZE,
    "patch_size": 4,
}
CORPUS = [
    "Is there a lesion in the left or right lung? Yes. No.",
    "What shape is it? Where is the round square one?",
] * 4


def create_tokenizer(special_tokens, **named_tokens):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    specials = ["<pad>", "<bos>", "<eos>", *special_tokens, *named_tokens.values()]
    tokenizer.train_from_iterator(CORPUS, vocab_size=400, special_tokens=specials, show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(tokenizer.to_str()),
        pad_token="<pad>",
        bos_token="<bos>",
        eos_token="<eos>",
        extra_special_tokens=named_tokens,
    )


def create_chat_template(start, user, image, assistant, end):
    return (
        start + "{% for turn in messages %}"
        f"{{{{ {user!r} if turn.role == 'user' else {assistant!r} }}}}"
        f"{{% for part in turn.content %}}{{{{ part.text if part.type == 'text' else {image!r} }}}}{{% endfor %}}"
        f"{{{{ {end!r} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {assistant.rstrip(' ')!r} }}}}{{% endif %}}"
    )


def create_smolvlm(model_type):
    tokenizer = create_tokenizer(["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"])
    options = {
        "tokenizer": tokenizer,
        "image_seq_len": 16,
        "chat_template": create_chat_template("<bos>", "User:", "<image>", "Assistant: ", "<end_of_utterance>\n"),
    }
    sizes = {"max_image_size": {"longest_edge": IMAGE_SIZE}, "size": {"longest_edge": 4 * IMAGE_SIZE}}
    if model_type == "smolvlm":
        images, videos = transformers.SmolVLMImageProcessor(**sizes), transformers.SmolVLMVideoProcessor()
        processor = transformers.SmolVLMProcessor(image_processor=images, video_processor=videos, **options)
    else:
        processor = transformers.Idefics3Processor(transformers.Idefics3ImageProcessor(**sizes), **options)
    config = {"image_token_id": processor.image_token_id, "scale_factor": 2, "pad_token_id": 0}
    return processor, config | {"text_config": {"model_type": "llama", **TEXT}, "vision_config": VISION}


def create_llava(model_type):
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": IMAGE_SIZE}, crop_size=IMAGE_SIZE),
        create_tokenizer(["<image>"]),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=create_chat_template("", "USER: ", "<image>\n", "ASSISTANT: ", " "),
    )
    vision = {"model_type": "clip_vision_model", **VISION, "patch_size": 8}
    config = {"text_config": {"model_type": "llama", **TEXT}, "vision_config": vision}
    return processor, config | {"image_token_id": processor.image_token_id}


def create_gemma(model_type):
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = create_tokenizer(["<start_of_turn>", "<end_of_turn>"], **names)
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size={"height": IMAGE_SIZE, "width": IMAGE_SIZE}),
        tokenizer,
        create_chat_template(
            "<bos>", "<start_of_turn>user\n", "<start_of_image>", "<start_of_turn>model\n", "<end_of_turn>\n"
        ),
        image_seq_length=16,
    )
    # The window is shorter than an image, and so than any prompt.
    layers = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
    ids = {f"{name}_index": getattr(tokenizer, f"{name}_id") for name in names}
    return processor, {"text_config": TEXT | layers, "vision_config": VISION, "mm_tokens_per_image": 16, **ids}


def create_qwen(model_type):
    names = ("vision_start", "vision_end", "image_pad", "video_pad", "im_start", "im_end")
    size = {"shortest_edge": 16**2, "longest_edge": 64**2}
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=4, size=size),
        create_tokenizer([f"<|{name}|>" for name in names]),
        transformers.Qwen3VLVideoProcessor(patch_size=4),
        create_chat_template(
            "",
            "<|im_start|>user\n",
            "<|vision_start|><|image_pad|><|vision_end|>",
            "<|im_start|>assistant\n",
            "<|im_end|>\n",
        ),
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    text = TEXT | {"rope_parameters": rope}
    vision = {"depth": 2, "hidden_size": 24, "intermediate_size": 24, "num_heads": 2, "patch_size": 4}
    vision |= {"out_hidden_size": 32, "num_position_embeddings": 16}
    if model_type == "qwen3_vl":
        vision["deepstack_visual_indexes"] = [0, 1]
    else:
        rope["partial_rotary_factor"] = 1.0
        text["layer_types"] = ["linear_attention", "full_attention", "linear_attention"]
        text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    ids = {f"{name}_token_id": getattr(processor, f"{name}_token_id") for name in (*names[:2], "image", "video")}
    return processor, {"text_config": text, "vision_config": vision, **ids}


ARCHITECTURES = {
    "smolvlm": create_smolvlm,
    "idefics3": create_smolvlm,
    "llava": create_llava,
    "gemma3": create_gemma,
    "qwen3_vl": create_qwen,
    "qwen3_5": create_qwen,
}


def write_vlm(directory, model_type="smolvlm"):
    processor, values = ARCHITECTURES[model_type](model_type)
    values["text_config"] = values["text_config"] | {"vocab_size": len(processor.tokenizer)}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **values)
        model = perturb_weights(transformers.AutoModelForImageTextToText.from_config(config))
    model.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


def get_vlm_options(directory):
    return [
        f"--model.generative.model={directory}",
        f"--model.generative.image_size={IMAGE_SIZE}",
        "--model.generative.max_answer_tokens=12",
    ]
