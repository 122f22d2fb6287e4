"""Pictures that the tests draw, and models that can see them."""

import base64
import io
import json
import shutil

from PIL import Image, ImageDraw, ImageFont

from tests.support.models import SEEING, SMALL, checkpoint, convert, made_once

COLOURS = ("red", "green", "blue", "yellow", "purple", "orange", "black", "pink")
WORDS = ("STOP", "HELLO", "APPLE", "RIVER", "TIGER", "CLOUD", "HOUSE", "MUSIC")


def block(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    data = base64.b64encode(file.getvalue()).decode()
    return {"type": "image", "base64": data, "mime_type": f"image/{kind.lower()}"}


def about(question, *pictures):
    blocks = [one if isinstance(one, dict) else block(one) for one in pictures]
    return {"role": "user", "content": [*blocks, {"type": "text", "text": question}]}


def plain(colour, size=(512, 512)):
    return Image.new("RGB", size, colour)


def word(text, size=110):
    ImageDraw.Draw(picture := plain("white")).multiline_text(
        (256, 256), text, "black", ImageFont.load_default(size), anchor="mm", spacing=size // 3
    )
    return picture


def dots(count):
    draw = ImageDraw.Draw(picture := plain("white"))
    for number in range(count):
        draw.circle((512 * (number + 0.5) / count, 256), 55, "blue")
    return picture


def noise(seed, size=(112, 112)):
    import numpy as np

    coarse = np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.NEAREST)


def one_tile():
    """SmolVLM, set to read an image as one tile. By default it enlarges each to up to 17."""

    def make(path):
        shutil.copytree(checkpoint(SEEING), path)
        settings = json.loads((file := path / "preprocessor_config.json").read_text())
        file.write_text(json.dumps({**settings, "size": {"longest_edge": 512}}))

    return made_once("SmolVLM-one-tile", make)


def with_projector(folder, kind="f32"):
    """The checkpoint as a GGUF file, with its projector beside it."""

    def make(path):
        path.mkdir()
        convert(folder, path / "model.gguf", kind, *["--no-mtp"] * ("qwen" in folder.name))
        convert(folder, path / "mmproj.gguf", "f32" if kind == "f32" else "f16", "--mmproj")

    return made_once(f"{folder.name}-{kind}-gguf", make) / "model.gguf"


_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _gemma3(hf, text, tokenizer):
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    words = tokenizer({**names, "image_token": "<image_soft_token>"}, "<start_of_image>")
    sight = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = hf.Gemma3Config(
        text_config={
            **text,
            "num_hidden_layers": 6,
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "sliding_window": 32,
        },
        vision_config={**sight, "image_size": 112, "patch_size": 7},
        mm_tokens_per_image=16,
        image_token_index=words.image_token_id,
    )
    model = hf.Gemma3ForConditionalGeneration(config)
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=0.3)
    images = hf.Gemma3ImageProcessorPil(size={"height": 112, "width": 112})
    return model, hf.Gemma3Processor(images, words, image_seq_length=16)


def _qwen3_5(hf, text, tokenizer):
    names = {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
    names |= {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    words = tokenizer(names, "<|vision_start|><|image_pad|><|vision_end|>")
    sight = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_heads": 2,
        "patch_size": 14,
    }
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25}
    from tests.support.tiny import QWEN

    config = hf.Qwen3_5Config(
        text_config={**QWEN, **text, "rope_parameters": {**rope, "mrope_section": [11, 11, 10]}},
        vision_config={**sight, "out_hidden_size": 64, "initializer_range": 0.2},
        **{f"{name}_id": getattr(words, f"{name}_id") for name in names},
    )
    images = hf.Qwen2VLImageProcessorPil(min_pixels=56 * 56)
    return hf.Qwen3_5ForConditionalGeneration(config), (images, words)


def tiny_seeing(name):
    """Random weights: Gemma 3 reads an image in both directions, and Qwen3.5 has M-RoPE."""
    import torch
    import transformers as hf
    from safetensors.torch import load_file, save_file

    from tests.support.tiny import TEXT

    def tokenizer(tokens, image):
        words = hf.AutoTokenizer.from_pretrained(checkpoint(SMALL), extra_special_tokens=tokens)
        words.chat_template = _TEMPLATE.replace("IMAGE", image)
        return words

    def make(path):
        torch.manual_seed(0)
        build = {"gemma3": _gemma3, "qwen3_5": _qwen3_5}[name]
        model, processor = build(hf, {**TEXT, "vocab_size": 49160}, tokenizer)
        for part in (model, *(processor if isinstance(processor, tuple) else [processor])):
            part.save_pretrained(path)
        # The converter knows the names that Gemma was published with.
        weights = load_file(file := path / "model.safetensors").items()
        renamed = {n.replace("vision_tower.", "vision_tower.vision_model."): w for n, w in weights}
        save_file(renamed, file, {"format": "pt"})

    return made_once(f"tiny-seeing-{name}", make)
