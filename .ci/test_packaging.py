"""Installs the product in each way that a user or Google's buildpacks would, and runs it.

These need the package index, so they are not among the tests of `make test`.
"""

import asyncio
import os
import re
import shlex
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from sqlalchemy import create_engine, make_url

from bot.setup.module import SOURCE
from sandbox.demo.processes import free_ports, running
from sandbox.demo.product import CONFIG
from sandbox.guard import guarded_environment
from sandbox.server import Sandbox
from sandbox.slack import OPERATOR
from tests.demo_process import PATIENCE, started
from tests.iam import uncovered
from tests.uploads import files_in, uploaded_from_the_clone

ROOT = Path(__file__).parents[1]
UV = Path(sys.executable).with_name("uv")

pytestmark = pytest.mark.timeout(900)


def install(folder, *arguments):
    """Makes a new environment, and returns its bin folder."""
    subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, folder], check=True)
    pip = [UV, "pip", "install", "--quiet", "--python", folder / "bin" / "python"]
    subprocess.run([*pip, *arguments], check=True)
    return folder / "bin"


def install_pinned(folder, requirement):
    return install(folder, requirement, "--constraints", ROOT / "requirements-dev.txt")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([UV, "build", "--quiet", "--out-dir", folder, ROOT], check=True)
    [built] = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module", params=["wheel", "git"])
def gemma_ops(request, tmp_path_factory, wheel):
    source = wheel.as_uri() if request.param == "wheel" else f"git+{ROOT.as_uri()}"
    folder = tmp_path_factory.mktemp(request.param)
    return install_pinned(folder, f"gemma-ops[demo] @ {source}") / "gemma-ops"


def test_the_installed_demo_deploys_a_server_and_reports_its_crash(gemma_ops, tmp_path):
    with started(gemma_ops, "demo", "--no-model", cwd=tmp_path, **guarded_environment()) as demo:
        for asset in re.findall(r'(?:src|href)="(/[^"]+)"', demo.get("/")):
            demo.get(asset)
        demo.types("/gemma deploy l4")
        demo.shows(r"l4\W* is ready")
        demo.post("/sandbox/crash", name="l4")
        demo.shows("(?i)out of memory")
    assert demo.process.returncode == 0


async def test_the_installed_bot_answers_a_command(gemma_ops, tmp_path):
    async with Sandbox() as box, AsyncExitStack() as stack:
        settings = settings_for(box, tmp_path, DATABASE_URL=f"sqlite:///{tmp_path}/state.db")
        url = await start(stack, "bot", [gemma_ops, "serve"], tmp_path, settings)
        box.slack.request_urls = [f"{url}/slack/events"]
        await box.slack.person(OPERATOR).types("/gemma help")
        await box.slack.wait_for_message("teardown", timeout=PATIENCE)


def test_the_installed_init_writes_all_that_production_is_built_from(gemma_ops, tmp_path):
    answers = "production\nmy-team-gemma\n\nC000000OPS\nU00000CALL\n\nsre@example.com\nsocket\n"
    subprocess.run([gemma_ops, "init"], input=answers, text=True, cwd=tmp_path, check=True)
    assert os.access(tmp_path / "infra" / "deploy", os.X_OK)
    assert files_in(tmp_path / SOURCE).keys() == uploaded_from_the_clone().keys()


def test_without_the_demo_extra_one_line_says_what_to_install(wheel, tmp_path):
    programs = install_pinned(tmp_path / "plain", wheel)
    done = subprocess.run(
        [programs / "gemma-ops", "demo"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "[demo]" in done.stderr and done.stderr.count("\n") == 1


@pytest.fixture
def image(tmp_path):
    """What a build uploads, and the PATH of a clean install of its requirements.txt."""
    workspace = tmp_path / "workspace"
    for name, content in uploaded_from_the_clone().items():
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).write_bytes(content)
    programs = install(tmp_path / "clean", "--no-deps", "-r", workspace / "requirements.txt")
    return workspace, f"{programs}{os.pathsep}{os.defpath}"


@pytest.fixture
def cloud_sql():
    """Variables in the form that Terraform sets: a socket folder, and the password apart."""
    server = make_url(os.environ["TEST_POSTGRES_URL"]).set(drivername="postgresql+psycopg")
    engine = create_engine(server, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection, TemporaryDirectory() as short_path:
        sockets = Path(short_path) / "acme-gemma:us-central1:gemma-ops"
        sockets.symlink_to(connection.exec_driver_sql("SHOW unix_socket_directories").scalar())
        connection.exec_driver_sql("CREATE ROLE gemma_ops LOGIN PASSWORD 'from-a-secret'")
        connection.exec_driver_sql("CREATE DATABASE gemma_ops OWNER gemma_ops")
        yield {
            "DATABASE_URL": f"postgresql+psycopg://gemma_ops@/gemma_ops?host={sockets}",
            "PGPASSWORD": "from-a-secret",
            "PGPORT": str(server.port),
        }
        connection.exec_driver_sql("DROP DATABASE gemma_ops WITH (FORCE)")
        connection.exec_driver_sql("DROP ROLE gemma_ops")
    engine.dispose()


async def test_bot_and_function_run_as_cloud_run_would_start_them(image, cloud_sql):
    workspace, path = image
    web = re.search(r"^web: (.+)$", (workspace / "Procfile").read_text(), re.MULTILINE)[1]
    launch = re.search(r'"functions-framework".*', (ROOT / "infra/services.tf").read_text())[0]

    async with Sandbox() as box, AsyncExitStack() as rest, AsyncExitStack() as bot:
        settings = settings_for(box, workspace, PATH=path, K_SERVICE="gemma-ops", **cloud_sql)
        bot_url, box.google.push_url = await asyncio.gather(
            start(bot, "bot", shlex.split(web), workspace, settings),
            start(rest, "function", re.findall(r'"(.+?)"', launch), workspace, settings),
        )
        box.slack.request_urls = [f"{bot_url}/slack/events"]
        for name in ("chat", "analyst"):
            await box.slack.person(OPERATOR).types(f"/gemma deploy l4 --name {name}")
            await box.slack.wait_for_message(f"{name} is ready", timeout=PATIENCE)

        await bot.aclose()  # From here on, every Google call is the function's.
        bots_calls = [call.method for call in box.google.calls]
        asked = len(box.google.model.requests)
        box.google.crash("chat")
        await box.slack.wait_for_message(
            where=lambda message: message.thread_ts and len(box.google.model.requests) > asked,
            timeout=PATIENCE,
        )
        functions_calls = [call.method for call in box.google.calls[len(bots_calls) :]]

    assert "logging.entries.list" in functions_calls
    assert uncovered(bots_calls, "bot") == uncovered(functions_calls, "alerts") == []


def settings_for(box, folder, **variables):
    (folder / "gemma-ops.toml").write_text(CONFIG)
    return {"HOME": str(folder), **guarded_environment(), **box.environment(), **variables}


async def start(stack, name, command, folder, settings):
    [port] = free_ports(1)
    settings = settings | {"HOST": "127.0.0.1", "PORT": str(port)}
    child = await stack.enter_async_context(
        running(name, command, folder / f"{name}.log", settings)
    )
    url = f"http://127.0.0.1:{port}"
    path = "/health" if name == "bot" else "/robots.txt"
    await child.wait_until_it_answers(url + path, any_status=name != "bot")
    return url
