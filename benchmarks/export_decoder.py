"""Export distilgpt2 with its key-value cache, and again with 4-bit weights, for `decoding.py`.

    python benchmarks/export_decoder.py

Needs torch, transformers, onnxscript and onnxruntime, and downloads the weights.
"""

import argparse
import tempfile
from pathlib import Path

import onnx
import torch
from onnxruntime.quantization import QuantFormat
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from transformers import AutoModelForCausalLM, DynamicCache

DOWNLOADS = Path(tempfile.gettempdir()) / "loop-workbench-models"


class Decoder(torch.nn.Module):
    """A language model whose cache is a list of tensors: a key and a value for each layer."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, past):
        cache = DynamicCache(config=self.model.config)
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.model(
            input_ids, attention_mask=attention_mask, position_ids=position_ids,
            past_key_values=cache, use_cache=True,
        )  # fmt: skip
        layers = result.past_key_values.layers
        return result.logits, *(x for layer in layers for x in (layer.keys, layer.values))


def export(path, dynamo, opset):
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", cache_dir=DOWNLOADS)
    config = model.config
    names = [f"{layer}.{part}" for layer in range(config.n_layer) for part in ("key", "value")]
    past = [torch.zeros(2, config.n_head, 5, config.n_embd // config.n_head) for _ in names]
    ids, mask = torch.ones(2, 3, dtype=torch.long), torch.ones(2, 8, dtype=torch.long)
    inputs = ["input_ids", "attention_mask", "position_ids"]
    inputs += [f"past_key_values.{name}" for name in names]
    axes = [{0: "batch", 1: length} for length in ("tokens", "total", "tokens")]
    cached = [{0: "batch", 2: "past"} for _ in names]
    shapes = (
        {"dynamic_shapes": (*axes, cached)}
        if dynamo
        else {"dynamic_axes": dict(zip(inputs, axes + cached, strict=True))}
    )
    torch.onnx.export(
        Decoder(model).eval(),
        (ids, mask, torch.arange(5, 8).repeat(2, 1), past),
        path,
        input_names=inputs,
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamo=dynamo,
        opset_version=opset,
        **shapes,
    )


def as_products(model):
    """The quantizer takes only `MatMul`, and GPT-2's layers are exported as `Gemm` with a bias."""
    nodes = []
    for node in model.graph.node:
        settings = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        if node.op_type != "Gemm" or settings.get("transA") or settings.get("transB"):
            nodes.append(node)
            continue
        (x, weights, bias), product = node.input, f"{node.output[0]}_product"
        nodes.append(onnx.helper.make_node("MatMul", [x, weights], [product], node.name))
        nodes.append(onnx.helper.make_node("Add", [product, bias], node.output, f"{node.name}_add"))
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model


def quantize(source, path, **settings):
    model = as_products(onnx.load(source))
    quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, **settings)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    export(DOWNLOADS / "distilgpt2.onnx", True, None)
    export(DOWNLOADS / "distilgpt2-opset23.onnx", True, 23)
    # Only the older exporter gives the last product weights of its own, which can be quantized.
    export(source := DOWNLOADS / "distilgpt2-torchscript.onnx", False, None)
    quantize(source, DOWNLOADS / "distilgpt2-q4.onnx")
    quantize(source, DOWNLOADS / "distilgpt2-q4-int8.onnx", accuracy_level=4)
    quantize(source, DOWNLOADS / "distilgpt2-q4-qdq.onnx", quant_format=QuantFormat.QDQ)


if __name__ == "__main__":
    main()
