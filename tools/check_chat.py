#!/usr/bin/env python3
"""Compare examples/chat/ with the transformers package, and print the perplexity of each format of weights.

`make chat-check` installs what this needs, and runs it on Linux:

    tools/check_chat.py build/examples/chat [FOLDER [TEXT]]

FOLDER holds HuggingFaceTB/SmolLM2-135M-Instruct, which is downloaded if none is given. TEXT is by default the Mozilla
Foundation's Public License 2.0, as Debian installs it. The reference computes in F32 from the same BF16 weights.
"""

import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf  # type: ignore[import-not-found,unused-ignore]
import huggingface_hub  # type: ignore[import-not-found,unused-ignore]
import torch  # type: ignore[import-not-found,unused-ignore]
import transformers  # type: ignore[import-not-found,unused-ignore]
from safetensors.torch import load_file  # type: ignore[import-not-found,unused-ignore]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "model.safetensors", "tokenizer.json"]
TEXT = "/usr/share/common-licenses/MPL-2.0"
TEXT_TOKENS = 2048
# Our cache rounds keys and values to F16, and the reference's does not. Logits range over about 40.
LOGIT_TOLERANCE = 0.05

HARD_TEXTS = [
    "",
    " ",
    "Hello, world! It's 12:45, and they've paid $1,234.56; WE'LL see. 'sun' ''s 'llama",
    "a  12   3\n\n4\t5 \u00bd\u00b2 \u2167 \u0663\u0664 \uff11\uff12 \u4e09",
    "def f(x):\r\n\t\treturn  x **2   \n\n\n    # done \n ",
    "\u00a0a\u00a0\u00a0b\u2003\u2003c\u3000\u0085d\u180ee\u200b \u2028\u2029\x0b\x0c\x1c\x1f f",
    "na\u00efve nai\u0308ve \u0395\u03bb\u03bb\u03ac\u03b4\u03b1 \u043c\u0438\u0440 \u4f60\u597d\uff0c\u4e16\u754c",
    "\u0645\u0631\u062d\u0628\u0627 \u0928\u092e\u0938\u094d\u0924\u0947 \ud55c\uad6d\uc5b4 \u0e44\u0e17\u0e22",
    "\U0001f469\u200d\U0001f469\u200d\U0001f467 \U0001f1eb\U0001f1f7\u2764\ufe0f \ufeff\ufffd\U0010ffff",
    "<|im_start|>user\n hi <|im_end|><|endoftext|> <|im_end| <|im_<|im_end|>|> <reponame><repo_name>",
    "\x00a\x04b \x06 t\x13he \U00040000\x7f",  # the vocabulary lacks some of these bytes
    *(unit * 100_001 for unit in ["a", " ", "\n", "7", "=", "ab", "\u4e2d"]),
]
PROMPTS = [
    "What is the capital of France?",
    "Write a Python function that adds 12 and 345.",
    "Repeat this: \u4f60\u597d\uff0c\u4e16\u754c \U0001f600",
]

failures: list[str] = []


def expect(is_right: bool, what: str) -> None:
    """Print a finding, and remember it if it is wrong."""
    print("ok    " if is_right else "WRONG ", what, flush=True)
    if not is_right:
        failures.append(what)


def run(*command: object, text_in: str = "") -> subprocess.CompletedProcess[bytes]:
    """Run a program. A child's peak memory starts at its parent's, so a small shell stands between it and PyTorch."""
    words = [word if isinstance(word, bytes) else str(word) for word in command]
    return subprocess.run(
        ["sh", "-c", '"$@"; exit', "sh", *words], input=text_in.encode(), capture_output=True, check=False
    )


def output_of(*command: object, text_in: str = "") -> tuple[str, str]:
    """Give what a program prints as its result and as its report. It must succeed, and print valid UTF-8."""
    result = run(*command, text_in=text_in)
    if result.returncode != 0:
        sys.exit(result.stderr.decode())
    return result.stdout.decode(), result.stderr.decode()


def check_tokenizer(program: Path, folder: Path, tokenizer: Any, text: str) -> None:
    """Encode hard texts, random ones and every character, and decode random tokens."""

    def ask(encode: list[str], decode: list[list[int]]) -> Any:
        return json.loads(output_of(program, folder, text_in=json.dumps({"encode": encode, "decode": decode}))[0])

    generator = random.Random(0)
    scraps = [hard[at : at + size] for hard in HARD_TEXTS for at in range(min(len(hard), 100)) for size in (1, 4, 12)]
    mixed = ["".join(generator.choices(scraps, k=generator.randint(1, 20))) for _ in range(5000)]
    # Most of the first tokens are single bytes, which make many broken characters.
    lists = [[generator.randrange(generator.choice([260, len(tokenizer)])) for _ in range(12)] for _ in range(5000)]
    answer = ask([], lists)
    wrong = sum("".join(ours) != tokenizer.decode(tokens) for ours, tokens in zip(answer["decode"], lists))
    expect(wrong == 0, f"{wrong} of {len(lists)} lists of tokens are streamed as another text")

    # These neighbours are cut differently for a letter, a number, white space and any other character.
    known = [chr(number) for number in answer["known_characters"] if not 0xD800 <= number < 0xE000]
    characters = ["".join(f"{c}'s  {c}" for c in known[at : at + 50]) for at in range(0, len(known), 50)]
    for name, texts in [
        ("hard texts", [*HARD_TEXTS, text]),
        ("random texts", mixed),
        (f"texts with the characters of Unicode {answer['unicode_version']}", characters),
    ]:
        wrong = sum(ours != theirs for ours, theirs in zip(ask(texts, [])["encode"], tokenizer(texts).input_ids))
        expect(wrong == 0, f"{wrong} of {len(texts)} {name} have other tokens")


def check_answer(chat: Path, folder: Path, model: Any, tokenizer: Any, prompt: str, is_raw: bool = False) -> None:
    """Compare the prompt's tokens, the logits of each step, the greedy answer and the printed text."""
    with tempfile.TemporaryDirectory() as scratch:
        dump = Path(scratch) / "dump.safetensors"
        printed, _ = output_of(chat, folder, prompt, "--tokens", 40, "--dump", dump, *["--raw"] * is_raw)
        ours = load_file(dump)
    if not is_raw:
        message = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(message, add_generation_prompt=True, tokenize=False)
    ids, answer = tokenizer.encode(prompt), ours["answer"].tolist()
    # Where the reference, given our answer so far, always picks our next token, its own greedy answer is ours.
    logits = model(torch.tensor([ids + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
    error = (logits - ours["logits"]).abs().max().item()
    has_ended = answer[-1] == model.config.eos_token_id
    expect(
        ours["prompt"].tolist() == ids
        and error <= LOGIT_TOLERANCE
        and logits.argmax(-1).tolist() == answer
        and (has_ended or len(answer) == 40)
        and printed == tokenizer.decode(answer[:-1] if has_ended else answer) + "\n",
        f"{len(ids)} tokens and a greedy answer of {len(answer)}, with logits within {error:.1e}: {printed[:40]!r}",
    )


def check_other_model(chat: Path, folder: Path, tokenizer: Any) -> None:
    """Run a small random model in F32 with an untied head, one key head, and heads wider than their share."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 42, "intermediate_size": 70, "num_hidden_layers": 2, "head_dim": 20}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_attention_heads=3, num_key_value_heads=1, initializer_range=0.2, **sizes
    )
    model = transformers.LlamaForCausalLM(config).eval()
    with tempfile.TemporaryDirectory() as other:
        model.save_pretrained(other)
        shutil.copy(folder / "tokenizer.json", other)
        check_answer(chat, Path(other), model, tokenizer, PROMPTS[0], is_raw=True)
        plain, rounded = (
            float(output_of(chat, other, PROMPTS[1], "--perplexity", *option)[0]) for option in ([], ["--bits", 8])
        )
        expect(abs(rounded / plain - 1) < 0.05, f"its perplexity is {plain:.0f}, and with 8 bits {rounded:.0f}")


def check_refusals(chat: Path, folder: Path) -> None:
    """Give bad arguments and bad files. Each must end in an error that names the cause."""

    def expect_error(cause: str, *arguments: object) -> None:
        result = run(chat, *arguments)
        message = result.stderr.decode()
        expect(result.returncode == 1 and cause in message, message.partition("\n")[0][:150])

    expect_error("usage", folder)
    expect_error("no option --bit", folder, "a", "--bit", 4)
    expect_error("8 or 4", folder, "a", "--bits", 5)
    expect_error("needs a value", folder, "a", "--bits")
    expect_error("positive whole number", folder, "a", "--tokens", "1x")
    expect_error("empty", folder, "")
    expect_error("UTF-8", folder, b"\xe4\xbd")
    expect_error("context", folder, "7" * 9000)

    config = json.loads((folder / "config.json").read_text())
    changes = [
        ("model_type", "gpt2", "model_type"),
        ("rope_scaling", {"rope_type": "llama3"}, "rope_scaling"),
        ("hidden_size", -1, "hidden_size"),
        ("num_key_value_heads", 2, "must divide"),
        ("num_hidden_layers", 29, "unexpected: model.layers.29"),
        ("intermediate_size", 1000, "misshapen"),
        ("tie_word_embeddings", False, "lm_head.weight"),
    ]
    damages: list[tuple[str, bytes | None, str]] = [
        ("config.json", json.dumps({**config, name: value}).encode(), cause) for name, value, cause in changes
    ]
    for name in FILES:
        with (folder / name).open("rb") as file:
            start = file.read((folder / name).stat().st_size // 100)
        damages += [(name, contents, name) for contents in (None, b"", start)]
    for name, contents, cause in damages:
        with tempfile.TemporaryDirectory() as other:
            for intact in set(FILES) - {name}:
                (Path(other) / intact).symlink_to((folder / intact).resolve())
            if contents is not None:
                (Path(other) / name).write_bytes(contents)
            expect_error(cause, other, "a")
            if name == "model.safetensors":
                expect_error(cause, other, "a", "--bits", 4)


def check_formats(chat: Path, folder: Path, model: Any, tokenizer: Any, text: str) -> None:
    """Compare perplexities, and peak memory with the weights' size. It leaves the reference's weights rounded."""
    ids = torch.tensor([tokenizer.encode(text)])
    matrices = [(weight, weight.bfloat16()) for weight in model.parameters() if weight.dim() == 2]
    for bits, name, tolerance in [(16, "BF16", 0.001), (8, "Q8_0", 0.01), (4, "Q4_0", 0.03)]:
        size = 0.0
        for weight, original in matrices:
            # As in the example, the embeddings never have fewer than 8 bits.
            kind = gguf.GGMLQuantizationType["Q8_0" if bits == 4 and weight is model.lm_head.weight else name]
            rounded = gguf.quantize(original.float().numpy(), kind)
            weight.copy_(torch.from_numpy(gguf.dequantize(rounded, kind)))
            size += rounded.nbytes / 2**20
        theirs = model(ids, labels=ids).loss.exp().item()
        option = ["--bits", bits] if bits < 16 else []
        ours = float(output_of(chat, folder, "--perplexity", *option, "--", text)[0])
        excess = ours / theirs - 1 if bits < 16 else abs(ours / theirs - 1)
        expect(excess <= tolerance, f"{bits} bits: perplexity {ours:.3f} on {ids.numel()} tokens; {name} {theirs:.3f}")

        answer, report = output_of(chat, folder, PROMPTS[0], *option)
        peak = float(re.findall(r"peak memory: ([\d.]+)", report)[0])
        expect("Paris" in answer and peak < size + 28, f"{bits} bits: peak {peak} MiB, for weights of {size:.1f}")


def main(programs: str, model_folder: str = "", text_file: str = TEXT) -> int:
    """Print the findings, and return the exit status."""
    chat, folder = Path(programs) / "chat", Path(model_folder or Path(programs) / "model")
    if not model_folder:
        huggingface_hub.snapshot_download(MODEL, local_dir=folder, allow_patterns=[*FILES, "tokenizer_config.json"])
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    # This class follows tokenizer.json. AutoTokenizer of version 5 puts GPT-2's rule for words in place of the file's,
    # and so leaves out the step that cuts digits apart.
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    tokenizer.chat_template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    text = Path(text_file).read_text(encoding="utf-8")
    tokens = tokenizer.encode(text)

    check_tokenizer(Path(programs) / "tokens", folder, tokenizer, text)
    check_refusals(chat, folder)
    for prompt in PROMPTS:
        check_answer(chat, folder, model, tokenizer, prompt)
    check_answer(chat, folder, model, tokenizer, "Once", is_raw=True)
    check_answer(chat, folder, model, tokenizer, tokenizer.decode(tokens[:600]), is_raw=True)
    check_other_model(chat, folder, tokenizer)
    check_formats(chat, folder, model, tokenizer, tokenizer.decode(tokens[:TEXT_TOKENS]))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if 2 <= len(sys.argv) <= 4 else __doc__)
