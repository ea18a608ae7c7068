"""Makes the real vectors that the benchmarks read. It takes about ten minutes on two cores.

    apt-get install wordnet-base && pip install -e ".[bench]"
    python -m benchmarks.make_embeddings FOLDER

The texts are the definitions in Princeton University's WordNet, and the model is sentence-transformers'
all-MiniLM-L6-v2. FOLDER gets glosses.txt, glosses.npy with a unit float32 row for each text, and
tokens.npy with a unit float16 row for each token.
"""

import argparse
from collections import defaultdict
from itertools import accumulate
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from onnxruntime import InferenceSession
from sklearn.preprocessing import normalize
from tokenizers import Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"
N_FEATURES, MOST_TOKENS, TOKENS_AT_ONCE = 384, 32, 1024


def read_glosses(wordnet):
    for word_class in ("noun", "verb", "adj", "adv"):
        for line in (wordnet / f"data.{word_class}").read_text().splitlines():
            _, found, gloss = line.partition(" | ")
            if found:
                yield gloss.strip()


def token_states(sequences):
    """Yields each sequence's number and the model's output for it. A batch has one length, and no padding."""
    model = InferenceSession(hf_hub_download(MODEL, "onnx/model_quantized.onnx"))
    by_length = defaultdict(list)
    for number, sequence in enumerate(sequences):
        by_length[len(sequence)].append(number)
    for length, numbers in by_length.items():
        step = TOKENS_AT_ONCE // length
        for batch in (numbers[first : first + step] for first in range(0, len(numbers), step)):
            tokens = np.array([sequences[number] for number in batch])
            inputs = {"input_ids": tokens, "attention_mask": 0 * tokens + 1, "token_type_ids": 0 * tokens}
            yield from zip(batch, model.run(None, inputs)[0], strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--wordnet", type=Path, default=Path("/usr/share/wordnet"))
    parser.add_argument("--texts", type=int, help="use only the first so many")
    options = parser.parse_args()

    texts = list(read_glosses(options.wordnet))[: options.texts]
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_truncation(MOST_TOKENS)
    tokenizer.no_padding()
    sequences = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    edges = [0, *accumulate(len(sequence) - 2 for sequence in sequences)]  # the two markers are left out
    glosses, tokens = np.empty((len(texts), N_FEATURES), "f4"), np.empty((edges[-1], N_FEATURES), "f2")
    for number, states in token_states(sequences):
        glosses[number] = states.mean(axis=0)
        words = states[1:-1]
        tokens[edges[number] : edges[number + 1]] = words / np.linalg.norm(words, axis=1)[:, None]

    options.folder.mkdir(parents=True, exist_ok=True)
    (options.folder / "glosses.txt").write_text("".join(f"{text}\n" for text in texts))
    np.save(options.folder / "glosses.npy", normalize(glosses))
    np.save(options.folder / "tokens.npy", tokens)


if __name__ == "__main__":
    main()
