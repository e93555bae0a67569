"""Whether a tool's result is an error: by the format's own mark if it has one, and otherwise by its text."""

import re
from typing import Any

import orjson

from pair_agent.dialogue import Record

_FLAGS = ("is_error", "isError")
_FAILED = ("error", "failed", "failure", "output-error", "output-denied", "outcome_failed", "outcome_deadline_exceeded")
_NO_ERROR = ("", "none", "null", "false", "no", "0", "ok", "success", "no error", "no errors", "n/a")
_ERROR_FIELDS = frozenset(["status", "message", "reason", "detail", "details", "code"])
_ERROR_START = re.compile(
    r"""[\s\[(<*#"'❌⚠️]{0,6}(?:
        (?:(?:tool|api|http|server|internal|fatal|validation|execution|unexpected|sql)[ _]){0,2}(?:error|exception)
            (?:\ code)?(?:\ ?\(?[A-Z]{0,4}\d+\)?(?:\ \(\w+\))?)?\**\ ?(?:[:：\]>!]|-\ |\.?\s*\Z)
            (?!\**\s*(?:none|null|false|0)[\s.]*(?:\n|\Z))
      | error\ (?:while|when|during|in\ (?:tool|call)|occurred|(?!handling|logging|reporting|tracking)\w+ing\b)
      | (?-i:(?:\w+\.){0,5}[A-Z]\w{1,60}(?:Error|Exception))(?:[:(]|\Z)
      | tool_use_error>
      | (?:an?\ )?(?:unexpected\ |internal\ )?(?:error|exception)\ (?:has\ )?occurred
      | (?:failed|unable)\ to\ \w | (?:failed|failure|fatal)\ ?[:!]
      | (?:tool|tool\ call|tool\ execution|command|request)\ (?:failed|timed\ out)\b
      | permission\ denied
      | (?:HTTP(?:/[\d.]+)?\ )[45]\d\d\b
      | [45]\d\d\ (?:client\ error|server\ error|bad\ |unauthori[sz]ed|forbidden|not\ found|too\ many|internal\ server
            |service\ unavailable)
      | (?:错误|エラー|오류|fehler|erreur|erro|errore|ошибка)\ ?[:：]
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_TRACEBACK = re.compile(r"^Traceback \(most recent call last\):", re.MULTILINE)
_JSON_HINT = re.compile(
    r'"(?:errors?|error_message|errorMessage|is_error|isError|success|ok|status_?[cC]ode)"'
    r'|"status": ?"?(?:[eEfF45])'
)


def error_mark(result: Record) -> bool | None:
    """Return what a result's message or part says of itself, or None if it says nothing."""
    for key in _FLAGS:
        if result.get(key) not in (None, ""):
            return _is_set(result[key])
    status = str(result.get("status") or result.get("state") or result.get("outcome")).lower()
    if status in _FAILED or _is_set(result.get("error")):
        return True
    # LangChain, whose results have the type "tool", writes "success" unless it is told otherwise.
    if status == "success" and result.get("type") != "tool":
        return False
    return None


def reads_as_error(text: str, pattern: str | None = None) -> bool:
    """Judge a result that has no mark. A `pattern` takes the place of the usual texts, and "none" matches nothing."""
    if pattern == "none":
        return False
    if text.startswith("{") and _JSON_HINT.search(text) and _is_error_object(text):
        return True
    if pattern:
        return re.search(pattern, text) is not None
    if _ERROR_START.match(text):
        return True
    return "Traceback" in text and _TRACEBACK.search(text) is not None


def _is_error_object(text: str) -> bool:
    """Only the top level counts: a failed payment inside an order is data, and the look-up worked."""
    try:
        result = orjson.loads(text)
    except ValueError:
        return False
    for key in _FLAGS:
        if isinstance(result.get(key), bool):
            return bool(result[key])
    for key in ("success", "ok"):
        if isinstance(result.get(key), bool):
            return not result[key]
    if any(_is_set(result.get(key)) for key in ("error", "error_message", "errorMessage")):
        return True
    if isinstance(result.get("errors"), list) and result["errors"] and not result.get("data"):
        return True
    status = str(result.get("status_code") or result.get("statusCode") or result.get("status")).lower()
    if status == "error" or re.fullmatch(r"[45]\d\d", status):
        return True
    # Beside other fields, "failed" is the state of the thing that was looked up.
    return status in _FAILED and result.keys() <= _ERROR_FIELDS


def _is_set(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().lower() not in _NO_ERROR
    if isinstance(value, float):  # a measurement such as 0.03 is no flag
        return value == 1
    return bool(value)
