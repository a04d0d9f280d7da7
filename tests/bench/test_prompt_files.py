import pytest

from bench.files.prompts import LARGEST_MB, parse_prompts, read_prompts
from core.errors import UsageError

CSV = 'prompt,expect\n"Où est Orléans, la ville?",France\nWhat is 3/2?,1.50\nSay hello,\n'
JSONL = (
    '{"prompt": "Où est Orléans, la ville?", "expect": "France"}\n'
    '{"prompt": "What is 3/2?", "expect": 1.50}\n'
    '{"prompt": "Say hello", "expect": null}\n'
)
SAME = {
    "csv": CSV.encode(),
    "excel": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "windows": CSV.encode("cp1252"),
    "unicode text": CSV.replace(",", "\t").replace("\t la", ", la").encode("utf-16"),
    "semicolons": (
        "sep=;\nOur prompts;;\n\nId; Expected ;Prompt\n1;France;Où est Orléans, la ville?\n;;\n"
        "2;1.50;What is 3/2?\n3;;Say hello"
    ).encode(),
    "titled": f"Prompts,\n,\n{CSV}".encode(),
    "from a chat": f"```csv\n{CSV}```\n".encode(),
    "json lines": JSONL.encode(),
    "powershell": JSONL.replace("\n", "\r\n\r\n").encode("utf-16"),
    "array": ("[\n" + JSONL.replace("}\n{", "},\n{").replace('", "', '",\n "') + "]").encode(),
}


@pytest.mark.parametrize("saved", SAME)
def test_prompts_are_the_same_however_they_were_saved(saved):
    prompts = parse_prompts(SAME[saved], "file")

    assert [(prompt.messages, prompt.expect) for prompt in prompts] == [
        ([{"role": "user", "content": "Où est Orléans, la ville?"}], "France"),
        ([{"role": "user", "content": "What is 3/2?"}], "1.50"),
        ([{"role": "user", "content": "Say hello"}], None),
    ]


def test_a_single_column_keeps_its_commas_and_each_prompt_knows_its_line():
    prompts = parse_prompts(b'prompt\nOne, two; three\n\n"Two\nlines"\nLast', "file")

    assert [(prompt.line, prompt.messages[0]["content"]) for prompt in prompts] == [
        (2, "One, two; three"),
        (4, "Two\nlines"),
        (6, "Last"),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "Prompts\nHi",
        "Prompts\nprompt\nHi",
        "Prompts,\nid,prompt\n1,Hi",
        "Prompt\nprompt;expect\nHi;",
    ],
)
def test_a_title_that_names_the_prompts_is_the_header_only_if_none_follows(text):
    [prompt] = parse_prompts(text.encode(), "file")

    assert prompt.messages[0]["content"] == "Hi"


def test_a_conversation_is_read_from_json_and_from_a_cell():
    turns = '[{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]'
    cell = turns.replace('"', '""')

    for text in (f'{{"messages": {turns}}}', f'messages\n"{cell}"'):
        [prompt] = parse_prompts(text.encode(), "file")
        assert [turn["content"] for turn in prompt.messages] == ["Be brief", "Hi"]


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("", "it is empty"),
        ("question,answer\nsecret,b", "no column named prompt"),
        ("prompt,expect\n", "no prompts"),
        ("prompt,Prompt\nsecret,b", "two columns named prompt"),
        ("prompt,expect\na,b\nsecret, too,b", "line 3 has more entries"),
        ('prompt,expect\na,b\n"secret,b\nc,d\n', "line 3 has a quote that is not closed"),
        ("prompt,expect\n,secret", "line 2 has no prompt"),
        ('{"prompt": "a"}\n\n{"prompt": "secret}\n{"prompt": "b"}', "line 3 is not valid JSON"),
        ('{"prompt": "a"}\n"secret"', "line 2 is not an object"),
        ('{"text": "secret"}', "line 1 has no prompt"),
        ('{"prompt": "a", "expect": ["secret"]}', "line 1: expect must be text"),
        ('{"prompt": "secret \\ud83d"}', "line 1: prompt has half of a character"),
        ('{"messages": [{"role": "secret", "content": "a"}]}', "line 1: each role"),
        ('{"messages": [{"role": "assistant", "content": "secret"}]}', "must be the user's"),
        ('{"prompt": ' + "[" * 100_000, "line 1 is nested too deeply"),
        ("prompt\n" + "secret\n" * 11, "over 10 prompts"),
        ("PK\x03\x04", "save the sheet as CSV"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_named_with_its_line_and_without_the_text(text, fault):
    with pytest.raises(UsageError) as raised:
        parse_prompts(text.encode(), "ours.csv", most=10)

    assert fault in raised.value.message and "ours.csv" in raised.value.message
    assert "secret" not in raised.value.message


def test_a_file_that_is_missing_or_too_large_is_refused(tmp_path):
    with pytest.raises(UsageError, match="No such file"):
        read_prompts(tmp_path / "ours.csv")
    with (tmp_path / "ours.csv").open("wb") as file:
        file.truncate(100 * LARGEST_MB << 20)
    with pytest.raises(UsageError, match=f"over {LARGEST_MB} MB"):
        read_prompts(tmp_path / "ours.csv")
