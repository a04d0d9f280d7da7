import pytest

from diagnosis import Catalogue, Source
from diagnosis.logfiles import split_log

BANNER = "INFO vLLM API server version 0.30.0"
STARTED = "INFO:     Application startup complete."
SERVED = 'INFO:     10.8.0.9:4102 - "POST /v1/completions HTTP/1.1" 200 OK'
FATAL = "ERROR [core.py:1110] EngineCore encountered a fatal error."
ECHO = "ERROR vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue."
ASKED_TO_STOP = "INFO [launcher.py:129] [shutdown] API server: shutdown triggered"
OOM = "ERROR torch.OutOfMemoryError: CUDA out of memory."
GPT = "ERROR Error with model error=ErrorInfo(message='The model `gpt-4o` does not exist.')"
STALLED = (
    "INFO Avg prompt throughput: 0.0 tokens/s, generation throughput: 0.0 tokens/s, Running: 2 reqs"
)
BUSY = STALLED.replace("0.0", "80.0")
IN_REQUEST = "ERROR:    Exception in ASGI application"


def diagnose(*lines, source=None, is_whole=False):
    return Catalogue.built_in().diagnose(lines, source, is_whole)


@pytest.mark.parametrize(
    ("lines", "fate"),
    [
        ([SERVED, FATAL, ECHO], "died"),
        ([ECHO], "died"),
        ([SERVED, ASKED_TO_STOP, ECHO, "Container called exit(143)."], None),
        ([SERVED, FATAL, ASKED_TO_STOP, ECHO], "died"),
        ([ASKED_TO_STOP, ECHO, BANNER, STARTED, FATAL], "died"),
        ([BANNER, "Traceback (most recent call last):", "OddError: no sprockets"], "did_not_start"),
        ([BANNER, "OddError: no sprockets", STARTED], None),
        ([BANNER, "WARNING OddError: no sprockets"], None),
        ([SERVED, IN_REQUEST, "OddError: no sprockets"], None),
        ([SERVED, STALLED, STALLED], "hung"),
        ([SERVED, STALLED, STALLED, BUSY], None),
        ([SERVED, GPT], None),
        (["Container called exit(0)."], None),
        ([SERVED.replace("200 OK", "500"), "INFO:     Shutting down"], "died"),
        ([SERVED, "INFO:     Shutting down"], None),
        (["ERROR Failed to start model server: no sprockets"], "did_not_start"),
        ([SERVED, "openai.BadRequestError: Error code: 400 - Unknown model type: x"], None),
    ],
)
def test_a_finding_says_what_became_of_the_server_and_only_a_failure_is_severe(lines, fate):
    finding = diagnose(*lines)
    assert (finding.fate, finding.severe) == (fate, bool(fate))


@pytest.mark.parametrize(
    ("ending", "fate"),
    [
        (["OddError: no sprockets"], "died"),
        (["Traceback (most recent call last):", "sprockets.Wedged: for good"], "died"),
        (['  File "/lib/sprockets.py", line 3, in turn'], "died"),
        (["INFO supervisor: child 7 ended, exitcode=-9, by SIGKILL"], "died"),
        (["WARNING launcher: it quit with exit status 3"], "died"),
        (["WARNING worker 2 crashed"], "died"),
        ([BANNER, "ERROR the sprockets would not turn"], "did_not_start"),
        ([STALLED, SERVED.replace("POST /v1/completions", "GET /health")], "hung"),
        (["INFO no word from rank 1 in 600 seconds"], "hung"),
    ],
)
def test_any_failure_that_ends_a_whole_log_is_a_death_unless_the_server_served_after(ending, fate):
    finding = diagnose(SERVED, *ending, source=Source(), is_whole=True)
    assert (finding.fate, finding.severe) == (fate, True)
    assert not diagnose(SERVED, *ending, SERVED, source=Source(), is_whole=True).fate
    # More may follow an entry that has just arrived, so it pages nobody.
    assert not diagnose(SERVED, *ending, source=Source()).fate


@pytest.mark.parametrize(
    "ending",
    [
        [IN_REQUEST, "Traceback (most recent call last):", "OddError: no sprockets"],
        ['  File "/lib/starlette/middleware/errors.py", line 3, in __call__', "OddError: no"],
        ["OddError: no sprockets", SERVED.replace("200 OK", "400 Bad Request")],
        ["Traceback (most recent call last):", "openai.AuthenticationError: Error code: 401"],
        [ASKED_TO_STOP, "OddError: no sprockets", "it quit with exit status 1"],
        ["it quit with exit status 0"],
        ["WARNING OddError: no sprockets"],
    ],
)
def test_a_log_may_end_in_a_refusal_a_warning_or_a_stop_that_was_asked_for(ending):
    assert not diagnose(SERVED, *ending, source=Source(), is_whole=True).severe


def test_a_death_stays_on_record_when_the_server_comes_back():
    finding = diagnose(SERVED, FATAL, OOM, ECHO, BANNER, STARTED, GPT)
    assert (finding.cause, finding.fate, finding.came_back) == ("gpu_out_of_memory", "died", True)


@pytest.mark.parametrize("earlier", [[GPT], [OOM, SERVED], [IN_REQUEST, "ImportError: audio"]])
def test_an_error_that_it_lived_through_does_not_explain_its_death(earlier):
    finding = diagnose(SERVED, *earlier, "Container called exit(1).")
    assert (finding.cause, finding.title, finding.severe) == ("unknown", "The server died", True)
    assert finding.evidence == ("Container called exit(1).",)


def test_a_busy_server_that_dies_of_an_exception_did_not_die_of_being_busy():
    turned_away = SERVED.replace("200 OK", "429 Too Many Requests")
    assert diagnose(turned_away).cause == "overloaded"
    assert diagnose(turned_away, FATAL, "KeyError: 7", ECHO).cause == "engine_bug"


def test_a_web_frameworks_models_and_engines_do_not_make_a_model_server():
    frames = [f'  File "/lib/{path}.py", line 3, in f' for path in ("db/models/q", "engine/base")]
    assert diagnose(*frames, "AttributeError: no email").cause == "app_bug"


def test_with_no_known_cause_the_innermost_exception_is_shown():
    inner, outer = "OddError: no sprockets", "RuntimeError: could not assemble"
    finding = diagnose(BANNER, "ERROR EngineCore failed to start.", inner, outer, ECHO)
    assert (finding.cause, finding.exception, finding.evidence) == ("unknown", inner, (inner,))


def test_asking_for_another_model_is_the_callers_mistake():
    finding = diagnose(GPT)
    assert (finding.cause, finding.callers_mistake, finding.severe) == ("bad_request", True, False)


@pytest.mark.parametrize(
    ("line", "of_a_model_server"),
    [
        ("sprockets.OutOfMemoryError: full", "gpu_out_of_memory"),
        ("ERROR 429 Too Many Requests", "overloaded"),
    ],
)
def test_another_service_is_not_given_a_model_servers_cause(line, of_a_model_server):
    assert diagnose(line, source=Source()).cause == of_a_model_server
    assert diagnose(line).cause != of_a_model_server


@pytest.mark.parametrize(
    ("frame", "cause", "fate"),
    [
        ('vllm/v1/core/sched/scheduler.py", line 3, in schedule', "engine_bug", "died"),
        ('vllm/sampling_params.py", line 3, in _verify_args', "bad_request", None),
        ('vllm/renderers/hf.py", line 3, in from_config', "unknown", "died"),
        ('vllm/config/cache.py", line 3, in __post_init__', "bad_engine_flag", "died"),
        ('shop/orders.py", line 3, in create', "app_bug", None),
    ],
)
def test_the_innermost_frame_explains_a_message_that_says_nothing(frame, cause, fate):
    finding = diagnose(f'  File "/lib/{frame}', "ValueError: no sprockets", is_whole=True)
    assert (finding.cause, finding.fate) == (cause, fate)


def test_the_echo_of_a_death_is_no_cause_while_its_reason_may_yet_arrive():
    assert [diagnose(ECHO, is_whole=w).cause for w in (False, True)] == ["unknown", "engine_bug"]


@pytest.mark.parametrize(
    ("line", "fate", "pages_at_once"),
    [
        ("ERROR o.s.boot.SpringApplication : Application run failed", "did_not_start", True),
        ("Node.js v22.3.0", "died", True),
        ('{"level": "fatal", "msg": "no sprockets"}', "died", False),
        ("ERROR no sprockets, exiting", "died", False),
        ("kernel: INFO: task java:41 blocked for more than 122 seconds.", "hung", False),
    ],
)
def test_only_a_runtimes_own_word_of_a_death_counts_while_more_may_follow(
    line, fate, pages_at_once
):
    lines = split_log(line)
    assert diagnose(*lines, is_whole=True).fate == fate
    assert diagnose(*lines).severe == pages_at_once


def test_an_exit_after_a_clients_complaint_is_the_servers_only_in_a_backends_own_log():
    lines = ["openai.BadRequestError: Error code: 400 - no", "ask exited with code 1"]
    assert not diagnose(*lines, is_whole=True).severe
    assert diagnose(*lines, source=Source(), is_whole=True).fate == "died"


def test_a_helper_that_gives_up_before_the_server_starts_is_no_death():
    helper = "Job for ops-agent.service failed because the control process exited with error code."
    assert not diagnose(helper, source=Source()).severe
    assert not diagnose(helper, BANNER, source=Source(), is_whole=True).severe


def test_a_new_start_after_an_error_and_giving_up_is_a_crash_loop():
    lines = ["KeyError: 'rope'", "Fatal error, exiting.", BANNER]
    assert diagnose(*lines, source=Source(), is_whole=True).fate == "died"
