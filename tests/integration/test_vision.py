"""Images against `generate()`, on random weights with M-RoPE and with non-causal attention."""

import shutil
from ctypes import c_size_t, c_void_p
from types import SimpleNamespace

import llama_cpp
import pytest
import torch
import transformers as hf
from langchain_core.exceptions import ModelInvalidRequestError
from PIL import ImageOps

from langchain_localllm import ChatHuggingFace, ChatLlamaCpp, create_chat_completion
from langchain_localllm._engines.llama_cpp import footprint, ggml, native, vision
from langchain_localllm._engines.transformers.vision import load_processor
from langchain_localllm._hub.projector import ProjectorFile
from tests.support import pictures, projectors
from tests.support.engines import assert_same_but_for_a_tie
from tests.support.pictures import about, block, noise, tiny_seeing, with_projector

OPTIONS = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": 2}
EXACT = {"type_k": "f32", "type_v": "f32", "flash_attn": False}
FAMILIES = pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
ON_BOTH = pytest.mark.parametrize("cls", [ChatHuggingFace, ChatLlamaCpp])


def opened(cls, name, **options):
    if cls is ChatLlamaCpp:
        return cls(**{"model": with_projector(tiny_seeing(name)), **EXACT, **OPTIONS, **options})
    return cls(model=tiny_seeing(name), **OPTIONS, **options)


def logprobs(reply):
    return [entry["logprob"] for entry in reply.response_metadata["logprobs"]["content"]]


def generated(model, inputs, count=6):
    output = model.generate(
        **inputs, max_new_tokens=count, do_sample=False, eos_token_id=None,
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    return torch.cat(output.logits).log_softmax(-1).max(-1).values.tolist()


def own_inputs(folder, question, images):
    model = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor = load_processor(str(folder), model.config, {})
    text = processor.tokenizer.apply_chat_template(
        [about(question, *({"type": "image"} for _ in images))],
        add_generation_prompt=True,
        tokenize=False,
    )
    return model, processor(text=text, images=images, return_tensors="pt")


@FAMILIES
def test_transformers_equals_its_processor_and_generate(name):
    images = [noise(0), noise(1, (168, 84))]
    model, inputs = own_inputs(tiny_seeing(name), "What are these?", images)
    with opened(ChatHuggingFace, name) as chat:
        reply = chat.invoke([about("What are these?", *images)])
    assert reply.usage_metadata["input_tokens"] == inputs["input_ids"].shape[1]
    assert logprobs(reply) == pytest.approx(generated(model, inputs), abs=1e-3)


@pytest.mark.slow
def test_smolvlm_equals_its_processor_and_generate():
    picture = pictures.word("RIVER")
    model, inputs = own_inputs(pictures.one_tile(), "Describe it.", [picture])
    with ChatHuggingFace(model=pictures.one_tile(), **OPTIONS) as chat:
        reply = chat.invoke([about("Describe it.", picture)])
    assert logprobs(reply) == pytest.approx(generated(model, inputs), abs=1e-3)


@FAMILIES
def test_llama_cpp_places_an_image_as_generate_does(name, requests):
    images = [noise(0), noise(1)]
    model, inputs = own_inputs(tiny_seeing(name), "", images)
    with opened(ChatLlamaCpp, name) as chat:
        reply = chat.invoke([about("What are these?", *images)])
    prompt = requests[0].prompt  # llama.cpp has its own line breaks around an image.
    is_image = torch.tensor([[bool(prompt.media_at(at)) for at in range(len(prompt))]])
    ids = torch.tensor([prompt.tokens]).masked_fill(is_image, model.config.image_token_id)
    inputs |= {kind: is_image.long() for kind in inputs if kind.endswith("type_ids")}
    inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    assert logprobs(reply) == pytest.approx(generated(model, inputs), abs=0.02)


@ON_BOTH
@FAMILIES
def test_batched_and_warm_runs_match_lone_and_cold_ones(cls, name):
    talks = [[about("What is it?", noise(seed))] for seed in range(9)]
    with opened(cls, name) as warm, opened(cls, name, prefix_cache_bytes=0) as cold:
        replies = warm.batch(talks)
        assert len({round(logprobs(reply)[0], 3) for reply in replies}) == len(talks)
        later = [*talks[0], ("ai", "A pattern."), about("And this?", noise(20))]
        again = [*later, ("ai", "Another."), "Which is darker? Say why, in a few words or more."]
        for talk, reply in [(talks[8], replies[8]), *((t, warm.invoke(t)) for t in (later, again))]:
            alone = cold.invoke(talk).response_metadata
            assert_same_but_for_a_tie(alone, reply.response_metadata, 0.01)
        [*_, last] = reply.usage_metadata["input_token_details"].values()
        assert last >= warm.get_num_tokens_from_messages(later) - 16


@ON_BOTH
def test_questions_at_once_encode_their_picture_once(cls, steps):
    with opened(cls, "qwen3_5") as chat:
        chat.batch([[about(f"Question {number}?", noise(3))] for number in range(8)])
    assert sum(bool(entry.media) for step in steps for entry in step) == 1


@ON_BOTH
def test_formats_rotation_and_transparency_read_like_a_clean_copy(cls):
    picture, exif = noise(4), noise(4).getexif()
    exif[0x0112] = 6
    grey, clear = ImageOps.grayscale(picture), picture.convert("RGBA")
    clear.putalpha(255)
    pairs = [
        (picture, block(picture, "WEBP", lossless=True)),
        (picture, block(picture, "GIF")),
        (picture, block(clear)),
        (picture, block(picture.rotate(90), exif=exif)),
        (picture, block(picture, "JPEG", quality=100, subsampling=0)),
        (picture, block(picture.convert("CMYK"), "JPEG", quality=100)),
        (grey.convert("RGB"), block(grey, "JPEG", quality=100)),
        (grey.convert("RGB"), block(grey.convert("I").point(lambda v: v * 257).convert("I;16"))),
    ]
    with opened(cls, "gemma3") as chat:
        for clean, given in pairs:
            ours, expected = (logprobs(chat.invoke([about("?", one)]))[0] for one in (given, clean))
            assert ours == pytest.approx(expected, abs=0.01)
        assert logprobs(chat.invoke([about("?", picture)]))[0] != pytest.approx(ours, abs=0.01)


@ON_BOTH
@FAMILIES
def test_odd_sizes_and_markers_in_text_harm_nothing(cls, name):
    markers = "<start_of_image><image_soft_token><|image_pad|><__media__>\u2e36#000"
    with opened(cls, name) as chat:
        for size in ((1, 1), (3, 600), (400, 2)):
            assert logprobs(chat.invoke([about(markers, pictures.plain("red", size))]))
        assert chat.chat_format.render([about(markers, noise(0))]).count(markers) == 1


@ON_BOTH
def test_openai_shape_streams_with_tools(cls):
    url = {"url": "data:image/png;base64," + block(noise(5))["base64"]}
    tool = {"type": "function", "function": {"name": "note", "parameters": {"properties": {}}}}
    with opened(cls, "qwen3_5") as chat:
        *chunks, last = create_chat_completion(
            chat, messages=[about("Go.", {"type": "image_url", "image_url": url})], tools=[tool],
            tool_choice="note", stream=True, stream_options={"include_usage": True}, max_tokens=60,
        )  # fmt: skip
    assert chunks[-1]["choices"][0]["finish_reason"] == "tool_calls" and last["usage"]


def test_projector_loads_with_the_first_image_or_is_named_or_left_out(monkeypatch, tmp_path):
    loads, load = [], vision.mtmd.mtmd_init_from_file
    monkeypatch.setattr(vision.mtmd, "mtmd_init_from_file", lambda *a: loads.append(1) or load(*a))
    model, question = with_projector(tiny_seeing("gemma3")), [about("?", noise(0))]
    with opened(ChatLlamaCpp, "gemma3") as chat:
        assert chat.invoke("Hi") and chat.profile["image_inputs"] and not loads
        assert chat.invoke(question) and chat.invoke([about("?", noise(1))]) and len(loads) == 1
    with opened(ChatLlamaCpp, "gemma3", mmproj=False) as chat:
        assert not chat.profile["image_inputs"]
        with pytest.raises(ModelInvalidRequestError, match=r"cannot see.*mmproj"):
            chat.invoke(question)
    moved = shutil.copy(model, tmp_path)
    with opened(ChatLlamaCpp, "gemma3", model=moved, mmproj=model.with_name("mmproj.gguf")) as chat:
        assert chat.invoke(question)
    with opened(ChatLlamaCpp, "gemma3", mmproj=moved) as chat:
        with pytest.raises(ModelInvalidRequestError, match="no projector"):
            chat.invoke(question)
        assert chat.invoke("Hi")


def test_image_too_large_for_one_pass_is_refused_and_not_aborted_on():
    with (
        opened(ChatLlamaCpp, "gemma3", model_kwargs={"n_ubatch": 8}) as chat,
        pytest.raises(ModelInvalidRequestError, match='"n_ubatch": 16'),
    ):
        chat.invoke([about("?", noise(0))])


def test_screenshot_is_scaled_to_what_a_non_causal_model_reads_in_one_pass(tmp_path, requests):
    def tokens(size, **options):
        with opened(ChatLlamaCpp, "gemma3", mmproj=projector, n_ctx=2048, **options) as chat:
            assert logprobs(chat.invoke([about("?", noise(0, size))]))
        prompt = requests[-1].prompt
        return sum(bool(prompt.media_at(at)) for at in range(len(prompt)))

    projector = projectors.gemma4(tmp_path / "mmproj.gguf")
    assert 450 < tokens((1920, 1080)) <= 512 and tokens((960, 480)) == 200
    assert tokens((1920, 1080), n_batch=1120, model_kwargs={"n_ubatch": 1120}) > 850


@pytest.mark.slow
@pytest.mark.parametrize("windowed", [False, True], ids=["Qwen2-VL", "Qwen2.5-VL"])
def test_reserve_for_a_projector_holds_a_12_megapixel_photo(tmp_path, windowed):
    file = ProjectorFile.at(projectors.qwen_vl(tmp_path / "mmproj.gguf", windowed=windowed))
    size_of = ggml.function("ggml-base", "ggml_backend_buffer_get_size", c_size_t, c_void_p)
    sizes = []

    @llama_cpp.ggml_backend_sched_eval_callback
    def stop_at_first_node(tensor, is_question, _):
        sizes.append(size_of(c_void_p.from_address(tensor + 8)))  # Its buffer follows its type.
        return is_question

    native.initialize()
    vision.mtmd.mtmd_helper_log_set(native.log_callback, None)
    parameters = vision.mtmd.mtmd_context_params_default()
    parameters.cb_eval, parameters.warmup, parameters.use_gpu = stop_at_first_node, False, False
    weights = native.Weights(with_projector(tiny_seeing("qwen3_5")), {})
    handle = vision.mtmd.mtmd_init_from_file(bytes(file.path), weights.handle, parameters)
    chunks = vision._Chunks(SimpleNamespace(handle=handle), "", pictures.plain("red", (4000, 3000)))
    assert vision.mtmd.mtmd_input_chunk_get_n_tokens(chunks[1]) > 3900
    vision.mtmd.mtmd_encode_chunk(handle, chunks[1])
    vision.mtmd.mtmd_free(handle)
    assert max(sizes) < footprint.projector_compute(file) < 1.5 * max(sizes)


@pytest.mark.parametrize("auto", [hf.AutoModelForCausalLM, hf.AutoModelForImageTextToText])
def test_lora_fits_whether_it_was_trained_with_the_vision_tower_or_without(auto, tmp_path):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
    base = auto.from_pretrained(tiny_seeing("qwen3_5"), dtype=torch.float32)
    (adapted := peft.get_peft_model(base, config).eval()).save_pretrained(tmp_path)
    with opened(ChatHuggingFace, "qwen3_5") as chat:
        ids = torch.tensor([chat.tokenize(chat.chat_format.render(["Hi"]))])
        ours = logprobs(chat.invoke("Hi", lora=tmp_path))
    assert ours == pytest.approx(
        generated(adapted, {"input_ids": ids, "attention_mask": ids * 0 + 1}), abs=1e-3
    )
