"""What a person reads from Slack's messages."""

import re

from core.messages import Tone
from sandbox.slack import BOT, OPS

# The one card for the services that fail after the first few of a minute.
STORM = "Other services: "


def bot_messages(slack, channel=None):
    return [message for message in slack.messages(channel) if message.user == BOT]


def is_working(message):
    return message.text.startswith(Tone.WORKING) or "Being fixed" in message.text


def is_down(message):
    return bool(re.search("was preempted, and is (still )?down", message.text))


def outage_reports(slack, name, since):
    """What the bot says of its own accord about a server that was taken back."""
    news = re.compile(rf"{name} (was preempted,|has lost its|has stopped, and the log)")
    return [m for m in bot_messages(slack) if float(m.ts) >= since and news.search(m.text)]


def operation_of(message):
    signature = re.search(r" · operation `(\w+)`", message.text)
    return signature and signature[1]


def incident_of(message):
    signature = message.thread_ts is None and re.search(r"incident `(\w+)`", message.text)
    return signature and signature[1]


def cards_about(slack, name):
    return [m for m in bot_messages(slack, OPS) if f"{name}: " in m.text and incident_of(m)]


def operation_messages(slack, deed):
    """Those of the operation that a command began, and not the bot's own at a lease's end."""
    shown = bot_messages(slack, deed.exchange.channel)
    return [m for m in shown if operation_of(m) and f"Asked by <@{deed.exchange.user}>" in m.text]
