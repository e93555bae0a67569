"""Logs of a toy shop whose agent looks orders up and cancels them, sometimes one that has shipped."""

import json
import random


def call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": function}]}


def look_up(statuses):
    """The messages in which the agent reads each order's status."""
    messages = []
    for order, status in statuses.items():
        result = json.dumps({"order_id": order, "status": status})
        messages += [call("get_order", order_id=order), {"role": "tool", "content": result}]
    return messages


def episode(number, tasks=20):
    rng = random.Random(number)
    orders = [f"W{rng.randrange(10**5, 10**6)}" for _ in range(2)]
    statuses = dict(zip(orders, rng.sample(["pending", "shipped"], 2), strict=True))
    chosen = rng.choice(orders)
    works = statuses[chosen] == "pending"
    messages = [
        {"role": "user", "content": f"Please cancel whichever you still can of {orders[0]} and {orders[1]}."},
        *look_up(statuses),
        call("cancel_order", order_id=chosen),
        {"role": "tool", "content": '{"status": "cancelled"}' if works else "Error: it has shipped"},
        {"role": "assistant", "content": "It is cancelled." if works else "Sorry, that did not work."},
    ]
    return {"id": number, "group": f"task-{number % tasks}", "messages": messages}
