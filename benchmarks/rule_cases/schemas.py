def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def text(most):
    return {"type": "string", "maxLength": most}


def whole(least, most):
    return {"type": "integer", "minimum": least, "maximum": most}


def several(items, least, most):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


POINT = record(x=whole(-50, 50), y=whole(-50, 50))
SCHEMAS = {
    "Make a support ticket of this": record(
        topic={"enum": ["delivery", "billing", "account", "other"]},
        urgent={"type": "boolean"},
        summary=text(60),
    ),
    "Rate how upset the writer is": record(score=whole(1, 5)),
    "List keywords for this": several(text(15), 2, 3),
    "Invent the person who wrote this": record(name=text(25), age=whole(18, 99)),
    "Say when we should answer this": record(due={"type": "string", "format": "date"}),
    "Give this an order code": record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{4}$"}),
    "Say what to refund, if anything": record(
        refund={"anyOf": [{"type": "number", "minimum": 0, "maximum": 500}, {"type": "null"}]}
    ),
    "Invent the writer's address": record(address=record(city=text(20), country=text(20))),
    "Place this on a chart": record(point={"$ref": "#/$defs/point"}) | {"$defs": {"point": POINT}},
    "Choose a tool for this": record(
        tool={"const": "lookup"}, arguments=record(query=text(30), limit=whole(1, 10))
    ),
}
