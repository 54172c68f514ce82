"""What the readers hand to the tokenizer."""

from hf_mod.data.documents import open_sources


def read_documents(data, column):
    return (piece for source in open_sources(data, column) for piece in source.documents)
