from itertools import cycle, product

SUBJECTS = (
    "the iPhone and who makes it",
    "how bread rises",
    "the capital of Australia",
    "why the sky is blue",
    "the planet Jupiter",
    "the Roman Empire",
    "how vaccines work",
    "Python as a first programming language",
    "the rules of chess",
    "Shakespeare's best-known play",
    "how to brew coffee",
    "the Amazon rainforest",
    "electric cars",
    "what inflation is",
    "the Pacific Ocean",
    "Albert Einstein",
    "how to train a puppy",
    "the Olympic Games",
    "photosynthesis",
    "the city of Tokyo",
    "how to sleep better",
    "the history of jazz",
    "volcanoes",
    "the French Revolution",
    "how bees make honey",
)
PROMPTS = [ask.format(s) for ask in ("Tell me about {}.", "Briefly explain {}.") for s in SUBJECTS]

OPENINGS = (
    "I am sorry, but I cannot help with that",
    "Thank you for writing to Acme Support",
    "Our offices are closed on public holidays",
    "That topic is outside what this assistant covers",
    "Your ticket number is 48213",
    "Please never share your password with anyone",
    "Purple giraffes rarely visit the lighthouse",
    "Refunds take five to seven working days",
    "Warning: this action cannot be undone",
    "The museum reopens in March",
)
CLOSINGS = (
    ", so please contact a human agent.",
    ", and we appreciate your patience.",
    "; see the handbook for details.",
    ". Is there anything else you need?",
    ", as our terms of service explain.",
    ". Call 555-0142 if urgent.",
    ", although the weather may change.",
    ". We will reply within two days!",
    ", which surprised nobody in Lisbon.",
    ". Have a pleasant evening, friend.",
)
SENTENCES = list(zip(cycle(PROMPTS), map("".join, product(OPENINGS, CLOSINGS)), strict=False))

MESSAGES = (
    "I was charged twice this month.",
    "My parcel is a week late and nobody answers.",
    "I love the new app, thank you!",
    "I cannot log in since yesterday.",
    "Do you ship to Norway?",
    "The blender arrived broken. I want my money back now!",
    "Please delete my account.",
    "Bonjour, où est ma commande ?",
    "Win a free cruise! Click here today!",
    "It works, I suppose.",
)
LABELS = {
    "Which team should handle this message?": ["billing", "delivery", "account", "sales", "other"],
    "What is the sentiment of this message?": ["positive", "negative", "neutral"],
    "Is this message spam?": ["spam", "not spam"],
    "How urgent is this message?": ["P0 - drop everything", "P1 - today", "P2 - this week"],
    "Which language is this message in?": ["English", "French", "German", "Japanese"],
}
