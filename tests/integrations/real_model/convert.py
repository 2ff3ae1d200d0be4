"""Downloads the model and writes it, with 8-bit weights, in llama.cpp's format. Its own converter needs PyTorch."""

import json
import struct
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
EIGHT_BITS = gguf.GGMLQuantizationType.Q8_0


def download(name):
    return Path(hf_hub_download(MODEL, name))


def read_weights(path):
    """A safetensors file of bfloat16, which is the upper half of a float32."""
    with path.open("rb") as file:
        [header_size] = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(header_size))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        halves = np.fromfile(path, "<u2", count=(end - start) // 2, offset=8 + header_size + start)
        yield name, np.left_shift(halves, 16, dtype=np.uint32).view(np.float32).reshape(entry["shape"])


def interleave(rows, heads):
    """For rotary positions llama.cpp pairs neighbouring rows, and Hugging Face the two halves of a head."""
    order = np.arange(len(rows)).reshape(heads, 2, -1).transpose(0, 2, 1).ravel()
    return rows[order]


def add_shape(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer):
    folder = download("tokenizer_config.json").parent
    tokenizer = json.loads(download("tokenizer.json").read_text())
    by_id = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    control = {added["id"] for added in tokenizer["added_tokens"]}
    kinds = [gguf.TokenType.CONTROL if number in control else gguf.TokenType.NORMAL for number in sorted(by_id)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([by_id[number] for number in sorted(by_id)])
    writer.add_token_types(kinds)
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def add_weights(writer, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads_of = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, weights in read_weights(download("model.safetensors")):
        heads = heads_of.get(name.split(".")[-2])
        rows, their_name = interleave(weights, heads) if heads else weights, names.get_name(name, [".weight"])
        if rows.ndim == 1:
            writer.add_tensor(their_name, rows)
        else:
            writer.add_tensor(their_name, gguf.quantize(rows, EIGHT_BITS), raw_dtype=EIGHT_BITS)


def main(target):
    config, partial = json.loads(download("config.json").read_text()), target.with_suffix(".part")
    writer = gguf.GGUFWriter(partial, "llama")
    add_shape(writer, config)
    add_tokenizer(writer)
    add_weights(writer, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.rename(target)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
