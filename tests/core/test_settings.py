from datetime import timedelta

import pytest

from core.database import database_url
from core.errors import BadSettings
from core.settings import load_settings

GOOD = '[access]\non_call = ["U00000CALL"]\n[backends.my-box]\nkind = "external"\nurl = "http://h/v1/"\n'


def load(tmp_path, content=GOOD, **variables):
    path = tmp_path / "gemma-ops.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings({"GEMMA_OPS_CONFIG": str(path), **variables})


def test_a_variable_beats_the_file_and_is_remembered_as_the_source(tmp_path):
    settings = load(
        tmp_path,
        GEMMA_OPS_ACCESS__ON_CALL="U0000000A, S0000000B",
        GEMMA_OPS_ACCESS__OPERATORS='["U0000000C"]',
        GEMMA_OPS_BACKENDS__MY_BOX__USD_PER_HOUR="0.6",
        GEMMA_OPS_PRESETS__L4__ENGINE_ARGS='["--enforce-eager"]',
        GEMMA_OPS_BACKENDS__OTHER='{"kind": "external", "url": "http://other/v1"}',
    )
    assert settings.backends["other"].url == "http://other/v1"
    assert settings.presets == {"l4": {"engine_args": ["--enforce-eager"]}}
    assert settings.access.on_call == ("U0000000A", "S0000000B")
    assert settings.access.operators == ("U0000000C",)
    assert settings.backends["my-box"].usd_per_hour == 0.6
    assert settings.sources["access.on_call"] == "GEMMA_OPS_ACCESS__ON_CALL"
    assert settings.sources["backends.my-box.url"].endswith("gemma-ops.toml")


def test_the_scale_moves_only_the_bots_own_intervals_and_none_that_is_given(tmp_path):
    given = '[timing]\nscale = 0.1\nsweep = "30s"\n'
    usual, quick = load(tmp_path, ""), load(tmp_path, given, GEMMA_OPS_ALERTS__QUIET="7s")
    changed = {
        f"{table}.{key}": value.total_seconds()
        for table in ("timing", "alerts", "money", "access")
        for key, value in getattr(quick, table)
        if isinstance(value, timedelta) and value != getattr(getattr(usual, table), key)
    }
    assert changed == {
        "timing.poll": 0.2,
        "timing.takeover": 3,
        "timing.patience": 60,
        "money.review": 30,
        "alerts.card_pause": 1.5,
        "alerts.follow_every": 0.4,
        "alerts.probe_every": 3,
        "alerts.quiet": 7,
        "alerts.window": 12,
    }
    assert quick.sources["money.review"] == "timing.scale"
    assert quick.sources["alerts.quiet"] == "GEMMA_OPS_ALERTS__QUIET"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    saved = f"# café\n{GOOD}".replace("\n", "\r\n").encode(encoding)
    assert load(tmp_path, saved) == load(tmp_path)


def test_a_file_pasted_from_a_web_page_reads_the_same(tmp_path):
    plain = GOOD + 'log_filter = "a AND b"\n'
    assert load(tmp_path, plain.replace(" ", "\xa0")) == load(tmp_path, plain)


@pytest.mark.parametrize(
    ("content", "variables", "says"),
    [
        ("[acess]\n", {}, "Did you mean access?"),
        ("[access]\noncall = []\n", {}, "access.oncall in "),
        ('[slack]\nchannel = "ops"\n', {}, "not a channel id"),
        ('[backends.a]\nkind = "external"\n', {}, "Missing setting backends.a.url"),
        ('[backends.a]\nkind = "external"\nulr = "x"\n', {}, "Did you mean url?"),
        ('[backends.a]\nkind = "external"\nurl = "h:8000"\n', {}, "http://"),
        ('[backends.a]\nkind = "external"\nurl = "http://key@h"\n', {}, "keep credentials out"),
        ("[slack\n", {}, "line 1"),
        ("[slack]\nchannel = “C123”\n", {}, "Retype the left double quotation mark"),
        ("a = " + "[" * 5000, {}, "nested too deeply"),
        ("a" + ".a" * 400_000 + " = 1", {}, "over 16 levels"),
        ("a" + " . a" * 30_000 + " = 1", {}, "over 16 levels"),
        ("[a" + '\t.\'b c\'."d.\\""' * 10_000 + "]", {}, "over 16 levels"),
        ("a = {" + "a. " * 30_000 + "a = 1}", {}, "over 16 levels"),
        ("a = " + "{a.a.a.a.a.a.a.a = " * 200 + "1" + "}" * 200, {}, "over 200 characters"),
        (f"[presets.{'a' * 400_000}]\nb = 1\nc = 2", {}, "over 200 characters"),
        ("", {"GEMMA_OPS_PRESETS" + "__A" * 5000: "1"}, "Unknown setting"),
        ("[timing]\nscale = 0", {}, "Bad setting timing.scale"),
        ("slack = 1", {}, "Bad setting slack in"),
        ("", {"GEMMA_OPS_SLACK__CHANEL": "C123"}, "GEMMA_OPS_SLACK__CHANEL. Did you mean channel?"),
        ("a = " + "9" * 5000, {}, "not valid TOML"),
        ("#" * (2**20 + 1), {}, "over 1 MB"),
        ("", {"GEMMA_OPS_ACCESS__ON_CALL": "[" * 5000}, "Bad setting access.on_call"),
        ("", {"GEMMA_OPS_SLAK__CHANNEL": "C123"}, "Did you mean slack?"),
        ("", {"GEMMA_OPS_CONFG": "x"}, "Unknown setting GEMMA_OPS_CONFG"),
        ("", {"GEMMA_OPS_CONFIG": "/no/such.toml"}, "Cannot read the config file /no/such.toml"),
        ("", {"PORT": "http"}, "Bad setting PORT"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_setting_is_named_in_one_line(tmp_path, content, variables, says):
    with pytest.raises(BadSettings) as raised:
        load(tmp_path, content, **variables)
    assert says in raised.value.message
    assert "\n" not in raised.value.message


@pytest.mark.parametrize(
    "variables",
    [
        {"K_SERVICE": "bot"},
        {"K_SERVICE": "bot", "DATABASE_URL": "sqlite:///x.db"},
        {"DATABASE_URL": "sqlite://"},
        {"DATABASE_URL": "mysql://h/db"},
        {"DATABASE_URL": "nonsense"},
    ],
)
def test_a_database_that_would_not_last_is_refused(tmp_path, variables):
    with pytest.raises(BadSettings, match="DATABASE_URL"):
        database_url(load(tmp_path, **variables))
