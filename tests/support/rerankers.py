"""A reranker that llama.cpp can run whole: ours, rebuilt with one token type, as RoBERTa has."""

import json
import shutil

from tests.support.models import RERANKER, checkpoint, convert, made_once

# The converter keeps a head under RoBERTa's names, and that head is BERT's pooler and classifier.
_AS_ROBERTA = {"bert.pooler.dense": "classifier.dense", "classifier": "classifier.out_proj"}
_TOKEN_TYPES = "bert.embeddings.token_type_embeddings.weight"


def _copy(source, folder, change):
    from safetensors.numpy import load_file, save_file

    file = shutil.copytree(source, folder) / "model.safetensors"
    save_file(change(load_file(file)), file, {"format": "pt"})


def _update(file, **fields):
    file.write_text(json.dumps({**json.loads(file.read_bytes()), **fields}))


def one_type_checkpoint():
    def make(folder):
        _copy(checkpoint(RERANKER), folder, lambda t: {**t, _TOKEN_TYPES: t[_TOKEN_TYPES][:1]})
        _update(folder / "config.json", type_vocab_size=1)
        _update(folder / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])

    return made_once("reranker-of-one-type", make)


def one_type_gguf():
    def renamed(tensors):
        parts = ((*name.rsplit(".", 1), tensor) for name, tensor in tensors.items())
        return {f"{_AS_ROBERTA.get(layer, layer)}.{kind}": tensor for layer, kind, tensor in parts}

    def make(path):
        _copy(one_type_checkpoint(), folder := path.parent / "reranker", renamed)
        convert(folder, path)

    return made_once("reranker-of-one-type-f32.gguf", make)
