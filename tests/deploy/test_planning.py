import pytest
from pydantic import ValidationError

from core.errors import BadSettings, UsageError
from core.settings import Settings
from deploy.planning.alternatives import DoesNotFit, alternatives, require_fit
from deploy.planning.family import FAMILY
from deploy.planning.fit import estimate
from deploy.planning.menu import preset_menu
from deploy.planning.options import Options, changed
from deploy.planning.plan import make_plan
from deploy.planning.presets import PRESETS, check_presets, preset
from deploy.planning.prices import running_price, stopped_price
from deploy.planning.request import DeployRequest
from deploy.planning.validation import check_location, check_name
from deploy.platforms.engine import flags_of
from deploy.platforms.registry import PLATFORMS
from deploy.spec import MANAGED
from tests.deploy.cloud import engine_args

DEFAULTS = Settings()


def spec_of(name, **options):
    return changed(preset(name, DEFAULTS), Options(**options))


@pytest.mark.parametrize(
    ("name", "length", "kv_gib", "kv_tokens", "users"),
    [
        ("l4", 32_768, 10.62, 835_627, 25.5),
        ("v5e", 16_384, 5.52, 321_376, 19.6),
        ("v6e", 65_536, 19.8, 1_151_744, 17.6),
    ],
)
def test_estimates_match_the_published_layouts(name, length, kv_gib, kv_tokens, users):
    layout = estimate(spec_of(name, max_model_len=length)).layout
    assert (layout.kv_gib, layout.kv_tokens, layout.full_context_users) == pytest.approx(
        (kv_gib, kv_tokens, users), rel=0.01
    )


@pytest.mark.parametrize(
    ("name", "size", "fitting"),
    [
        ("l4", None, "e2b e4b e2b-qat e4b-qat 12b-qat"),
        ("g4", None, "e2b e4b 12b 26b 31b e2b-qat e4b-qat 12b-qat 31b-qat"),
        ("a100", None, "e2b e4b 12b e2b-qat e4b-qat 12b-qat 31b-qat"),
        ("a100", "a2-ultragpu-1g", "e2b e4b 12b 26b 31b e2b-qat e4b-qat 12b-qat 31b-qat"),
        ("h100", None, "e2b e4b 12b 26b 31b e2b-qat e4b-qat 12b-qat 31b-qat"),
        ("v5e", None, "e2b"),
        ("v6e", None, "e2b e4b 12b"),
        ("v6e", "v6e-4", "e2b e4b 12b 26b 31b"),
        ("cloudrun", None, "e2b e4b 12b 26b 31b e2b-qat e4b-qat 12b-qat 31b-qat"),
    ],
)
def test_each_size_fits_where_it_is_published_to(name, size, fitting):
    sizes = ["e2b", "e4b", "12b", "26b", "31b", "e2b-qat", "e4b-qat", "12b-qat", "31b-qat"]
    fits = [
        m for m in sizes if estimate(spec_of(name, size=size, model=m, max_model_len=8192)).fits
    ]
    assert fits == fitting.split()


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_fits_and_whatever_is_offered_instead_of_a_misfit_fits_as_typed(name):
    assert estimate(preset(name, DEFAULTS)).fits
    for model in FAMILY:
        spec = spec_of(name, model=model.id)
        if not estimate(spec).fits:
            offered = alternatives(spec, DEFAULTS)
            assert offered
            assert all(estimate(spec_of(o.preset, **o.options)).fits for o in offered)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("l4", {"model": "31b", "provisioning": "on-demand"}),
        ("h100", {"model": "31b", "max_model_len": "256k", "gpu_memory_utilization": 0.8}),
        ("g4", {"kv_cache_dtype": "fp8", "max_model_len": "256k", "gpu_memory_utilization": 0.7}),
        ("cloudrun-l4", {"model": "12b", "max_instances": 3}),
        (
            "v5e",
            {"model": "31b", "max_num_batched_tokens": 512, "engine_args": "--language-model-only"},
        ),
    ],
)
def test_what_is_offered_keeps_the_options_behind_its_fit_and_its_price(name, options):
    offered = alternatives(spec_of(name, **options), DEFAULTS)
    assert offered[0].preset == name
    for offer in offered:
        typed = spec_of(offer.preset, **offer.options)
        assert estimate(typed).fits and running_price(typed, DEFAULTS) == offer.usd_per_hour


def test_a_forced_plan_still_says_that_it_does_not_fit():
    plan = make_plan("l4", DeployRequest(model="31b", force=True), DEFAULTS)
    assert plan.failure() is None
    assert plan.to_message().title == "By estimate, gemma-4-31B-it does not fit l4"


def test_force_overrides_an_estimate_but_not_arithmetic():
    with pytest.raises(DoesNotFit, match=r"59.0 GiB.*would fit: l4 .*--size g2-standard-48"):
        require_fit(spec_of("l4", model="31b"), DEFAULTS)
    require_fit(spec_of("l4", model="31b"), DEFAULTS, force=True)
    with pytest.raises(DoesNotFit, match="Tensor parallel 4"):
        require_fit(spec_of("v5e", tensor_parallel=4), DEFAULTS, force=True)
    with pytest.raises(DoesNotFit, match="must hold the whole context"):
        require_fit(spec_of("l4", engine_args="--no-enable-chunked-prefill"), DEFAULTS, force=True)


def test_tensor_parallelism_follows_the_size_in_googles_spelling():
    spec = spec_of("v5e", size="V5E-4")
    assert (spec.hardware, spec.tensor_parallel) == ("v5litepod-4", 4)
    assert spec_of("l4", size="g2-standard-32").tensor_parallel == 1
    with pytest.raises(UsageError, match="Did you mean g2-standard-"):
        spec_of("l4", size="g2-standard-6")


def test_extra_engine_arguments_replace_our_own_and_keep_json_whole():
    spec = spec_of("v5e", engine_args="""--limit_mm_per_prompt='{"image": 0}' --seed 1""")
    words = engine_args(spec)
    assert words[0] == "google/gemma-4-E2B-it"
    assert words.count("--limit-mm-per-prompt") == 1
    assert flags_of(words)["--limit-mm-per-prompt"] == ['{"image": 0}']
    assert flags_of(words)["--served-model-name"] == ["chat"]


@pytest.mark.parametrize(
    ("option", "value", "says"),
    [
        ("model", "a/b; reboot", "Hugging Face id"),
        ("model", "a/b\n", "Hugging Face id"),
        ("model", "gs://bucket/../x", "Hugging Face id"),
        ("model", "google/gemma-4-E4B-it-qat-q4_0-gguf", "use google/gemma-4-E4B-it-qat-w4a16-ct"),
        ("model", "26b-qat", "nearest is google/gemma-4-26B-A4B-it"),
        ("model", "google/gemma-4-4B-it", "publishes no"),
        ("image", "vllm/vllm-openai:nightly", "tag moves"),
        ("image", "vllm/vllm-openai", "with its version"),
        ("revision", "--port", "commit"),
        ("engine_args", "--seed $(id)", "word, a number or JSON"),
        ("engine_args", "--seed '1\n--port'", "word, a number or JSON"),
        ("engine_args", "--seed 1 -tp 4", "word, a number or JSON"),
        ("engine_args", "--por 1", "endpoint"),
        ("engine_args", "--Trust_Remote_Code", "nobody has reviewed"),
        ("engine_args", "--worker-extension-cls a.B", "nobody has reviewed"),
        ("engine_args", "--kv-transfer-config.kv_connector_module_path a", "nobody has reviewed"),
        ("engine_args", """--speculative-config '{"trust_remote_code":true}'""", "nobody"),
        ("engine_args", "--grpc", "endpoint"),
        ("engine_args", "--disable-log-stats", "looked idle"),
        ("engine_args", "--limit-mm-per-prompt.image --seed 1", "exactly one value"),
        ("engine_args", "--swap-space 4", "removed from vLLM"),
        ("engine_args", "--max-model-len 1", "option of its own"),
        ("engine_args", "--seed '1", "closing quotation"),
    ],
)
def test_bad_input_is_refused_with_its_cause(option, value, says):
    with pytest.raises(ValidationError, match=says):
        Options(**{option: value})


@pytest.mark.parametrize("word", ["", "a b", "-a", "a-", "1a", "a\n", "é", "a" * 31, "$(id)"])
def test_bad_names_and_zones_are_refused(word):
    with pytest.raises(ValueError, match="a name is"):
        check_name(word)
    with pytest.raises(ValueError, match="give a zone"):
        check_location(word)


def test_prices_follow_the_list_and_the_config_and_unknown_is_not_zero():
    disk = stopped_price(spec_of("l4"), DEFAULTS)
    assert disk == pytest.approx(150 * 0.10 / 730, abs=1e-4)
    assert running_price(spec_of("l4", size="g2-standard-8"), DEFAULTS) == pytest.approx(
        0.512 + disk, abs=1e-3
    )
    assert running_price(spec_of("v6e", size="v6e-4"), DEFAULTS) == 5.40
    assert running_price(spec_of("cloudrun", max_instances=3), DEFAULTS) == pytest.approx(
        3 * 3.187, abs=0.01
    )
    configured = Settings(money={"prices": {"v5litepod-1": {"flex-start": 0.5}}})
    assert running_price(spec_of("v5e"), configured) == 0.5
    unlisted = spec_of("l4").model_copy(update={"hardware": "a3-megagpu-8g"})
    assert running_price(unlisted, DEFAULTS) is None


def test_the_config_overrides_a_preset_and_an_option_overrides_both():
    settings = Settings(presets={"l4": {"max_model_len": "16k", "model": "e2b"}})
    spec = changed(preset("l4", settings), Options(model="12b-qat"))
    assert (spec.max_model_len, spec.model) == (16_384, "google/gemma-4-12B-it-qat-w4a16-ct")


@pytest.mark.parametrize(
    ("tables", "says"),
    [
        ({"presets": {"l4": {"max_modle_len": 1}}}, "l4.max_modle_len. Did you mean max_model_len"),
        ({"presets": {"v5": {}}}, "presets.v5. Did you mean v5e"),
        ({"presets": {"v5e": {"disk_gb": 200}}}, "Compute Engine only"),
        ({"presets": {"l4": {"image": "x:latest"}}}, "presets.l4.image: that tag moves"),
        ({"money": {"prices": {"g2-standrad-4": {"spot": 1}}}}, "Did you mean g2-standard-4"),
    ],
)
def test_a_mistake_in_the_config_stops_start_up(tables, says):
    with pytest.raises(BadSettings, match=says):
        check_presets(Settings(**tables))


def test_platforms_share_no_name_and_describe_all_that_they_offer():
    platforms = [PLATFORMS[kind] for kind in MANAGED]
    assert len(PRESETS) == sum(len(platform.catalog.presets) for platform in platforms)
    names = {hardware.name for platform in platforms for hardware in platform.catalog.hardware}
    assert len(names) == sum(len(platform.catalog.hardware) for platform in platforms)
    for kind in MANAGED:
        assert {spec.kind for spec in PLATFORMS[kind].catalog.presets} == {kind}
        for hardware in PLATFORMS[kind].catalog.hardware:
            assert hardware.usd_per_hour and set(hardware.skus) == set(hardware.usd_per_hour)
            assert PLATFORMS[kind].catalog.places[hardware.chip]


def test_the_menu_shows_a_misfit_whose_cure_is_the_presets_own_size():
    settings = Settings(presets={"l4": {"size": "g2-standard-48"}})
    request = DeployRequest(model="31b", size="g2-standard-4")
    assert [choice.fits for choice in preset_menu(settings, request, {}).presets] == [False]
