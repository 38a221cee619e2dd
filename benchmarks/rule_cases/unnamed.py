"""Requests for JSON whose prompts name no key, and mostly do not ask for JSON at all."""

from rule_cases.schemas import record, several, text, whole

TEXT, WHOLE, NUMBER, FLAG = ({"type": each} for each in ("string", "integer", "number", "boolean"))
DATE = TEXT | {"format": "date"}


def among(*values):
    return {"enum": list(values)}


def many(items):
    return {"type": "array", "items": items}


def or_null(schema):
    return {"anyOf": [schema, {"type": "null"}]}


def loose(required, **properties):
    """An open object, as Pydantic writes one."""
    return {"type": "object", "properties": properties, "required": required.split()}


PLACE = {"$defs": {"Place": loose("city country", city=TEXT, country=TEXT)}}
UNNAMED = [
    ("Maria Lopez is 34 and lives in Seville.", record(name=TEXT, age=WHOLE, city=TEXT)),
    ("I loved this phone, it lasts for days!", record(sentiment=among("positive", "negative"))),
    ("What is the capital of Japan?", loose("answer", answer=TEXT, confidence=NUMBER)),
    ("Two coffees and one bagel, please.", record(items=many(record(product=TEXT, count=WHOLE)))),
    ("Tell me about Hamlet.", loose("title author", title=TEXT, author=TEXT, year=WHOLE)),
    ("Name three fruits.", many(TEXT)),
    ("My card was charged twice!", record(team=among("billing", "shipping"), urgent=FLAG)),
    (
        "Ann Berg works at Volvo in Gothenburg, Sweden.",
        loose("person office", person=TEXT, office={"$ref": "#/$defs/Place"}) | PLACE,
    ),
    ("The dentist will see you on 14 March 2025.", record(event=TEXT, date=DATE)),
    ("Put 'good morning' into French.", record(translation=text(40))),
    ("What is 12 times 4?", record(result=WHOLE)),
    ("Is the Moon a planet?", record(verdict=FLAG, reason=TEXT)),
    ("Write to joe@example.com about the lease.", record(to=TEXT | {"format": "email"}, re=TEXT)),
    ("The hotel was fine, but noisy.", record(stars=whole(1, 5))),
    ("Invent a hero for a fantasy game.", record(name=TEXT, role=among("mage", "thief", "knight"))),
    ("How do I make pancakes?", record(dish=TEXT, ingredients=many(TEXT))),
    ("It is 21 degrees and sunny in Rome.", record(location=TEXT, celsius=NUMBER, sky=TEXT)),
    ("Fly me from Oslo to Madrid.", record(origin=TEXT, destination=TEXT, day=or_null(DATE))),
    ("The blue kettle costs $24.99.", loose("item price", item=TEXT, price=NUMBER, colour=TEXT)),
    ("Bonjour, comment allez-vous ?", record(language=among("English", "French", "German"))),
    ("You have won a prize! Click here now!", record(is_spam=FLAG)),
    ("Tag this: a study of coral reefs and warming seas.", record(tags=several(TEXT, 1, 5))),
    ("Remind me to water the plants.", loose("task", task=TEXT, priority=among("low", "high"))),
    ("Tell me about gold.", record(symbol=TEXT, atomic_number=WHOLE)),
    ("Leeds beat Hull 3-1.", record(winner=TEXT, loser=TEXT, goals=several(WHOLE, 2, 2))),
    ("Turn the kitchen light off.", record(device=TEXT, room=TEXT, state=among("on", "off"))),
    ("Order AB-1234 has not come.", record(order=TEXT | {"pattern": "^[A-Z]{2}-[0-9]{4}$"})),
    ("Recommend a film.", loose("title", title=TEXT, director=TEXT, genres=many(TEXT))),
    ("Tim is 9 and his sister Eva is 12.", many(record(name=TEXT, age=WHOLE))),
    ("The app crashes when I upload a photo.", record(headline=text(80), severity=whole(1, 3))),
    ("Describe Canada.", record(capital=TEXT, languages=many(TEXT), landlocked=FLAG)),
    (
        "Draw a circle that is 5 units from its centre to its edge.",
        {
            "anyOf": [
                record(kind={"const": "square"}, side=NUMBER),
                record(kind={"const": "circle"}, radius=NUMBER),
            ]
        },
    ),
    ("Call Dr Okafor on 555-0142.", record(contact=TEXT, phone=TEXT, email=or_null(TEXT))),
    ("Give me a word that means happy.", record(synonym=TEXT)),
    ("Invoice 881 from Acme comes to 1250 euros.", record(vendor=TEXT, total=NUMBER, unit=TEXT)),
    ("Set me a question on the planets.", record(question=TEXT, options=several(TEXT, 2, 4))),
    ("I has two cat.", record(corrected=TEXT | {"description": "The sentence, in good English"})),
    ("Selling my red 2018 Toyota Corolla.", loose("", make=TEXT, model=TEXT, year=WHOLE)),
    ("Book a table for four at 7 pm.", record(intent=among("book", "cancel"), guests=WHOLE)),
    ("Who painted the Mona Lisa?", {"type": "object", "additionalProperties": TEXT}),
]
