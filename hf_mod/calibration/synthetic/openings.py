"""What the model is given to continue or to answer. Words in braces are made up anew each time."""
# ruff: noqa: RUF001

PROSE = (
    "{place} is a small town on the river {name}. Its history begins in {year}, when",
    "{person} was a composer and teacher. Born in {place} in {year},",
    '"I never meant to come back," {name} said, and put the key on the table.',
    "{firm} said on Tuesday that it would close its plant in {place}, and that",
    "In this study we measured how sleep affects memory in {count} adults.",
    "To install the program, first",
    "Plants turn light into sugar in two stages. In the first,",
    "Once upon a time, a fox called {name} lived at the edge of",
    "Preheat the oven. While it warms up,",
    "In the winter of {year}, the army of General {name}",
    "Dear {person},\n\nThank you for your letter of {date}.",
    "{place} won the final on Saturday, after {person}",
    "ok so I've been having this problem with my laptop for {count} days now and",
    "The court held that {firm} had broken its contract with {person}, because",
    "Patients with {name} syndrome usually notice",
    "The film follows {person}, a retired pilot who",
    "Prices rose by {decimal}% last year, and economists",
    "What do we mean when we call an action free? One answer is that",
    "I bought this kettle {count} days ago, and here is my honest review.",
    "Interviewer: How did you get started?\n{name}: Well,",
    "A volcano forms where",
    "The cheapest way to get from {place} to {place2} is",
    "1. Definitions. In this agreement,",
    "A computer network sends data in packets. Each packet",
    "The {name} dynasty ruled for {count} years. Its kings",
    "Minutes of the meeting of {date}\nPresent: {person}, {person2}\n\n",
    "The {word} is a bird of marshes and lakes. It feeds on",
    "Good teachers know that children learn best when",
)
MATHS = (
    "Theorem. Let n be a positive integer. Then",
    "Example. A tank holds {number} litres, and loses {count} litres an hour. To find",
    "To differentiate $f(x) = {count}x^3 - {count2}x$, we",
    "Two dice are thrown. The probability that",
    "A ball of mass {decimal} kg is dropped from {count} m. Its energy",
    "Here is how to multiply {count} by {count2}, step by step.\n\n",
    "{name} saves ${count} a month and {name2} saves ${count2}. Let us work out how much",
    "The determinant of the matrix $A = \\begin{{pmatrix}}",
    "In a right triangle with legs of {count} cm and {count2} cm,",
)
CODE = (
    "// Fetch the list of users and show it.\nasync function load{name}(url) {{\n",
    "#include <stdio.h>\n#include <stdlib.h>\n\nstatic int {key}(const char *path) {{\n",
    "import numpy as np\nimport pandas as pd\n\n\ndef {key}(frame):\n",
    "CREATE TABLE {word} (\n    id INTEGER PRIMARY KEY,\n",
    "import java.util.*;\n\npublic class {name} {{\n    private",
    '<!DOCTYPE html>\n<html lang="en">\n<head>\n  <title>{firm}</title>\n',
    "#!/bin/bash\nset -e\n\nfor file in",
    "use std::collections::HashMap;\n\npub struct {name} {{\n",
    "import torch\nfrom torch import nn\n\n\nclass {name}(nn.Module):\n",
    "services:\n  {word}:\n    image:",
)
LANGUAGES = (
    "Die Stadt {name} liegt an einem Fluss und ist vor allem für ihren alten Markt bekannt. Im Jahr {year} wurde",
    "Le village de {name} se trouve au pied des montagnes. Chaque été, ses habitants organisent une fête où",
    "La ciudad de {name} creció gracias al comercio con los pueblos de la costa. Durante muchos años, sus",
    "这座城市位于两条河流之间，已经有八百多年的历史。每年春天，",
    "Этот город стоит на берегу большой реки. Зимой здесь очень холодно, и поэтому жители",
    "Quando {name} arrivò in città, non conosceva nessuno. Trovò lavoro in una piccola libreria, dove",
    "A ilha de {name} vive da pesca e do turismo. Nos últimos anos, o governo decidiu",
    "この町は海に近く、昔から漁業が盛んでした。最近では、",
    "Het dorp {name} ligt tussen de weilanden. Vroeger woonden er vooral boeren, maar",
    "تقع هذه المدينة على ساحل البحر، وهي معروفة بأسواقها القديمة. وفي كل عام",
    "Miasto {name} leży nad jeziorem i co roku przyciąga wielu turystów. Najstarszym budynkiem jest",
    "यह गाँव नदी के किनारे बसा है। यहाँ के ज़्यादातर लोग खेती करते हैं और",
    "Kota {name} terletak di tepi laut. Sebagian besar penduduknya bekerja sebagai",
    "이 도시는 산과 바다 사이에 있습니다. 여름이 되면 많은 사람들이",
    "{name} kasabası bir dağın eteğinde kurulmuştur. Burada yaşayan insanlar",
)
REQUESTS = (
    "Explain how vaccines work, in words that my nephew {name} could follow.",
    "Write a Python function called {key} that merges two sorted lists.",
    "A train covers {number} km in {count} hours. What is its speed? Show your steps.",
    "Tell me a short story about {person}, who keeps the lighthouse at {place}.",
    "I have an exam tomorrow. What caused the fall of the Roman Empire?",
    "Draft an email to {person} at {firm}, and ask to move our deadline to {date}.",
    "I am going to Japan for {count} days with my friend {name}. What should we see?",
    "What is the difference between weather and climate? Please give an example of each.",
    "Make this more polite: {name}, your report on {place} is late again, and I need it by {time}.",
    "Translate into French: {person} has lived in {place} since {year}.",
    "My dog {name} will not stop barking when I leave the house. What can I do?",
    "I have rice, {count} grams of cheese and some onions. Suggest a dinner.",
)
ABOUT_DOCUMENTS = (
    "Summarise this text.",
    "List the people and places that this mentions.",
    "What are the main facts here? Keep the names and numbers.",
    "Rewrite this in your own words.",
)
ABOUT_CODE = "Explain what this code does.", "Which functions and variables does this use?", "Review this code."
# Ways to put a request beside its document.
FRAMES = (
    "{document}\n\n{request}",
    "Here are my notes.\n\n{document}\n\n{request}",
    "Use only what is written below.\n\n{document}\n\nNow: {request}",
    "<document>\n{document}\n</document>\n\n{request}",
    "{request}\n\n{document}",
)
# What stands before each side's turns, for a model without a chat template.
SPEAKERS = ("Q:", "A:"), ("User:", "Assistant:"), ("Question:", "Answer:"), ("Task:", "Response:")
