"""What is known about each token besides its id: one byte of flags."""

START = 1  # the first token of a document
ANSWER = 2  # plain text, a completion, or an assistant's turn
SEPARATOR = 4  # put after a document by the reader
