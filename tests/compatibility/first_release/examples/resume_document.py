"""Computes a long document once. Later runs take its keys and values from a store.

python examples/resume_document.py STORE FILE QUESTION

STORE is a folder or valkey://HOST:PORT. The model is that of own_model.py, and reads bytes.
"""

import sys
from pathlib import Path

from own_model import Model

import kvffi

location, document, question = sys.argv[1:]
prompt = list(Path(document).read_bytes() + question.encode())

model = Model()
with kvffi.install():
    cache = model.vm["create_cache"]()
cache.model_id = "own_model.py, seed 0"  # must change whenever the weights do

prefixes = kvffi.PrefixStore(cache, location)
reused = prefixes.add_sequence(0, tokens=prompt)
hidden = model.run(cache, 0, prompt[reused:])
prefixes.publish(0, prompt)
print(f"Reused {reused} of {len(prompt)} tokens. The last hidden state starts with {hidden[0]:.3f}")
