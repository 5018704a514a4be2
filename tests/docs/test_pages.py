"""The manual's links and names lead somewhere, and some test runs each of its code blocks."""

import re

import pytest
from pages import DOCS, PAGES, code_blocks

ROOT = DOCS.parent
# For each page: how many of its blocks each test file runs. A `text` block is output, not code.
RUN_BY = {
    "../README.md": {
        "docs/engines/test_first_steps.py": 1,
        "install/test_install.py": 1,
        "docs/test_pages.py": 1,
    },
    "tutorial.md": {"docs/engines/test_tutorial.py": 11},
    "engines/aibrix.md": {"integrations/aibrix/test_aibrix_managers.py": 2},
    "engines/gpu.md": {"gpu/test_gpu_doctor.py": 1},
    "engines/lmcache.md": {
        "integrations/lmcache/test_lmcache_server.py": 1,
        "integrations/lmcache/test_lmcache_plugin.py": 1,
    },
    "engines/routers.md": {"integrations/routers/test_routing.py": 2},
    "engines/sglang.md": {"integrations/sglang/whole_servers.py": 2},
    "engines/transformers.md": {"integrations/transformers/test_prompt_cache.py": 1},
    "engines/vllm.md": {"docs/engines/test_first_steps.py": 1},
    "operating/deploy.md": {"deploy/test_deploy_page.py": 2, "deploy/chart_on_a_cluster.py": 2},
    "operating/install.md": {"install/test_install.py": 4},
    "operating/pool.md": {"docs/test_examples.py": 1},
    "operating/recipes.md": {"docs/engines/test_recipes.py": 6},
    "operating/sizing.md": {"docs/test_examples.py": 3},
    "operating/tiers.md": {"docs/test_examples.py": 2, "tiers/tier_servers.py": 1},
    "reference/api.md": {"docs/test_examples.py": 2},
    "reference/cli.md": {"docs/test_examples.py": 1},
    "reference/traces.md": {"docs/test_examples.py": 1},
}


@pytest.mark.parametrize("page", PAGES)
def test_some_test_runs_each_block(page):
    tests = RUN_BY.get(page, {})
    assert len(code_blocks(page, r"(?!text\n)\w+")) == sum(tests.values())
    for test in tests:
        assert f'"{page}"' in (ROOT / "tests" / test).read_text()


@pytest.mark.parametrize("page", PAGES)
def test_make_targets_and_scripts_exist(page):
    rules = "".join(path.read_text() for path in [ROOT / "Makefile", *ROOT.glob("mk/*.mk")])
    text = (DOCS / page).read_text()
    targets = re.findall(r"(?:`|^|^\$ )make ([a-z][\w-]+)(?=`| +[A-Z#]|$)", text, re.MULTILINE)
    assert set(targets) <= set(re.findall(r"^([\w-]+):", rules, re.MULTILINE))
    paths = re.findall(r"[` ]((?:bench|examples|shmcache|src_c|tests|tools)/[\w/.-]*\w)", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_ci_runs_the_readme_s_make_targets():
    targets = re.findall(r"^make (\S+)", code_blocks("../README.md", "sh")[-1], re.MULTILINE)
    assert targets == ["demo", "test"]
    in_ci = re.search(r"for target in (.*?); do", (ROOT / ".ci/run").read_text(), re.DOTALL)[1]
    assert set(targets) <= set(in_ci.split())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", [*PAGES, "../tools/cuda-stand-in/README.md"])
def test_links_lead_somewhere(name):
    page = (DOCS / name).resolve()
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"(docs/{page})" not in readme] == []
