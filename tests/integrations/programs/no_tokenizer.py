"""Replaces the tokenizer that Inspect's mock model would download to count its tokens."""

from types import SimpleNamespace

import tiktoken

tiktoken.get_encoding = lambda name: SimpleNamespace(encode=lambda text, **options: text.split())
