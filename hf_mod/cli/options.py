"""Arguments that several commands take."""

from typing import Annotated

from typer import Argument, Option

Model = Annotated[str, Argument(metavar="MODEL", help="The folder or Hub id of a converted model.")]
Out = Annotated[str, Argument(metavar="OUT", help="A new folder for the result.")]
Budget = Annotated[float | None, Option(help="Decoder FLOPs as a share of dense; 1.0 turns routing off.")]
HoldBudget = Annotated[
    bool | None,
    Option(help="Move the thresholds within each text, so that it keeps the budget. [default: the model's]"),
]
PACKING_HELP = "Documents that share a window are kept apart, or joined."
LOSS_ON_HELP = "In chats and completions, predict the answers, or all."
DATA_HELP = "Text: a file, folder, glob or Hub data set. May be given more than once."
Data = Annotated[list[str] | None, Option(help=DATA_HELP)]
Column = Annotated[str | None, Option(help="The column of the data that holds the text.")]
Length = Annotated[int | None, Option(help="Tokens in a window. [default: 512]")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, mps... [default: an accelerator if there is one]")]
Dtype = Annotated[
    str | None, Option(help="float32, bfloat16 or float16. [default: float32 on a CPU, else the checkpoint's]")
]
Quantize = Annotated[str | None, Option(help="int8 stores the backbone's matrices in 8 bits.")]
Seed = Annotated[int, Option(help="Seed for all that is random.")]
Json = Annotated[bool, Option("--json", help="Print JSON, not a table.")]
