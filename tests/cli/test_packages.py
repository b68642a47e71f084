"""What users get without a checkout: an installed prefix, packages, and the library."""

import json
import re
import shutil
import tarfile

import pytest
from harness import PROGRAM, REFERENCES, ROOT, SMALL, Result, execute, on_rank, output_of
from hosts import skip_unless_it_runs

BUILD = PROGRAM.parent
STEPS = (*SMALL, "--device", "cpu", "--train-iters", 3, "--deterministic")
# The command after this finds an empty folder in place of the checkout and its build.
WITHOUT_CHECKOUT = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', ROOT)
PARENT_PROJECT = """\
cmake_minimum_required(VERSION 3.22)
project(parent LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
add_custom_target(glog)  # names that a project may well have
add_custom_target(xxhash)

include(FetchContent)
FetchContent_Declare(eagerpipe GIT_REPOSITORY "${URL}" GIT_TAG main)
FetchContent_MakeAvailable(eagerpipe)

add_executable(custom_schedule custom_schedule.cc)
target_link_libraries(custom_schedule PRIVATE eagerpipe::eagerpipe)
"""


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    output_of(["cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder], folder)
    return folder


@pytest.fixture(scope="module")
def prefix(packages):
    """The archive, unpacked where it was never built to be."""
    (archive,) = packages.glob("*.tar.gz")
    with tarfile.open(archive) as files:
        top = files.getnames()[0].split("/")[0]
    output_of(["tar", "xf", archive], packages)
    return (packages / top).rename(packages / "a prefix")


@pytest.fixture(scope="module")
def examples(prefix):
    """Built from the prefix alone, by find_package."""
    folder = prefix.with_name("examples")
    source = prefix / "share" / "doc" / "eagerpipe" / "docs" / "examples"
    output_of(["cmake", "-S", source, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}"], prefix)
    output_of(["cmake", "--build", folder, "-j2"], prefix)
    return folder


def train(line, folder, *flags):
    done = execute([*line, *STEPS, *flags, "--output-dir", "records"], folder)
    return Result(done.returncode, done.stdout, done.stderr, folder / "records")


def files_under(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir()}


@pytest.mark.slow
def test_the_archive_trains_with_the_checkout_gone(prefix, run, tmp_path):
    skip_unless_it_runs(*WITHOUT_CHECKOUT, "true")
    assert execute([*WITHOUT_CHECKOUT, PROGRAM, "--version"], tmp_path).returncode != 0
    line = [*WITHOUT_CHECKOUT, prefix / "bin" / "eagerpipe-ranks", 2, prefix / "bin" / "eagerpipe"]
    installed = train([*line, "train"], tmp_path, "--save", "saved").ok()
    assert installed.curve() == run("train", *STEPS).ok().curve()


@pytest.mark.slow
def test_an_install_holds_what_the_archive_does_and_does_not_point_back(prefix, tmp_path):
    output_of(["cmake", "--install", BUILD, "--prefix", tmp_path], tmp_path)
    assert files_under(tmp_path) == files_under(prefix)
    (library,) = tmp_path.glob("lib*/libeagerpipe.so")
    for binary in (tmp_path / "bin" / "eagerpipe", library):
        assert str(ROOT) not in output_of(["readelf", "--dynamic", binary], tmp_path)
    for config in tmp_path.rglob("*.cmake"):
        assert str(ROOT) not in config.read_text()
    symbols = output_of(["nm", "--dynamic", "--defined-only", "--demangle", library], tmp_path)
    assert all("eagerpipe::api::" in symbol for symbol in symbols.splitlines())


@pytest.mark.slow
def test_the_installed_tokeniser_keeps_its_packages_in_the_users_cache(prefix, tmp_path):
    (tmp_path / "eagerpipe").mkdir()
    (tmp_path / "eagerpipe" / "venv").symlink_to(ROOT / ".deps" / "venv")  # saves a download
    before = files_under(prefix)
    line = [prefix / "bin" / "eagerpipe-tokenize", "--help"]
    assert "--chat-template" in output_of(line, tmp_path, {"XDG_CACHE_HOME": str(tmp_path)})
    assert files_under(prefix) == before


@pytest.mark.slow
def test_the_deb_needs_the_packages_of_all_that_it_links(packages, tmp_path):
    if not shutil.which("dpkg-shlibdeps"):
        pytest.skip("a .deb is made only where dpkg-shlibdeps is installed")
    (deb,) = packages.glob("*.deb")
    needs = re.findall(
        r"(?:^|, )([^ ,\n]+)", output_of(["dpkg-deb", "-f", deb, "Depends"], tmp_path)
    )
    output_of(["dpkg-deb", "--extract", deb, tmp_path], tmp_path)
    program = tmp_path / "usr" / "bin" / "eagerpipe"
    for library in ("glog", "absl_status", "xxhash", "mpi"):
        loaded = re.search(rf"lib{library}\.so\S* => (\S+)", output_of(["ldd", program], tmp_path))
        owner = execute(["dpkg-query", "--search", f"*{loaded[1]}"], tmp_path).stdout.split(":")[0]
        assert not owner or owner in needs  # a site's own library has no package
    assert len(train([program, "train"], tmp_path).ok().metrics()) == 3


def test_version_names_the_back_ends_and_libraries(tmp_path):
    text = output_of([PROGRAM, "--version"], tmp_path)
    cache = (BUILD / "CMakeCache.txt").read_text()
    assert text.startswith("eagerpipe " + re.search("CMAKE_PROJECT_VERSION:STATIC=(.*)", cache)[1])
    assert re.search(r"\d[\d.]+", output_of(["mpirun", "--version"], tmp_path))[0] in text
    assert re.search(r"CPU back end: OpenBLAS \d", text)
    if "libcudart" in output_of(["readelf", "--dynamic", PROGRAM], tmp_path):
        assert re.search(r"CUDA back end: CUDA 1\d.*cuDNN \d+\.\d+.*NCCL 2\.\d+", text)
    else:
        assert "CUDA back end: not built" in text


@pytest.mark.slow
def test_the_custom_schedule_example_equals_one_rank(prefix, examples, run, tmp_path):
    assert len((ROOT / "docs/examples/custom_schedule.cc").read_text().splitlines()) < 40
    line = [prefix / "bin" / "eagerpipe-ranks", 2, examples / "custom_schedule"]
    waves = train(line, tmp_path, "--schedule", "waves", "--micro-batches", 6).ok()
    assert waves.record("summary.json")["settings"]["schedule"] == "waves"
    assert waves.curve() == run("train", *STEPS, "--micro-batches", 6).ok().curve()


@pytest.mark.slow
def test_two_models_train_at_once_on_their_own_grids(prefix, examples, run, tmp_path):
    gpt2 = ("--model", REFERENCES / "gpt2" / "config.json", "--data-parallel-size", 2)
    pools = {"llama": (4, ("--tensor-parallel-size", 2)), "gpt2": (2, gpt2)}
    for name, (_, flags) in pools.items():
        words = (*STEPS, *flags, "--output-dir", name)
        (tmp_path / f"{name}.flags").write_text(" ".join(f'"{word}"' for word in words))
    line = [prefix / "bin" / "eagerpipe-ranks", 6, examples / "two_models"]
    env = {"CUDA_VISIBLE_DEVICES": ""}  # or the script would add --share-gpu
    out = output_of([*line, 4, "llama.flags", "gpt2.flags", "both.json"], tmp_path, env)

    events = json.loads((tmp_path / "both.json").read_text())["traceEvents"]
    names = {
        event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"
    }
    for name, (ranks, flags) in pools.items():
        alone = run("train", *STEPS, *flags, ranks=ranks).ok()
        assert Result(0, "", "", tmp_path / name).curve() == alone.curve()
        assert f"{name}.flags: loss {alone.column('loss')[0]:.6g} to " in out
        busy = {event["pid"] for event in events if event["ph"] == "X"}
        assert sum(names[pid].startswith(f"{name}: ") for pid in busy) == ranks


@pytest.mark.slow
def test_a_project_that_fetches_it_by_git_url_trains(prefix, examples, run, tmp_path):
    # The files as they are now, so that changes are tested before they are committed.
    origin, parent, build = tmp_path / "origin", tmp_path / "parent", tmp_path / "build"
    shutil.copytree(
        ROOT, origin, ignore=shutil.ignore_patterns(".*", "build", "build-*", "runs", "tests")
    )
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "--initial-branch=main"], ["add", "."], ["commit", "--message=Add all"]):
        output_of([*git, *words], origin)
    parent.mkdir()
    (parent / "CMakeLists.txt").write_text(PARENT_PROJECT)
    shutil.copy(ROOT / "docs" / "examples" / "custom_schedule.cc", parent)

    options = [
        f"-DURL={origin.as_uri()}",
        "-DEAGERPIPE_CUDA=OFF",
        f"-DCMAKE_PREFIX_PATH={ROOT}/.deps/root/usr",
    ]
    # For the shortest build: a folder is one unit, and folders compile side by side.
    options += ["-DCMAKE_UNITY_BUILD_BATCH_SIZE=0", *(["-GNinja"] if shutil.which("ninja") else [])]
    output_of(["cmake", "-S", parent, "-B", build, *options], tmp_path)
    output_of(["cmake", "--build", build, "-j2"], tmp_path, timeout=1800)
    assert "CMAKE_BUILD_TYPE:STRING=\n" in (build / "CMakeCache.txt").read_text()
    assert not (build / "compile_commands.json").exists()
    shutil.rmtree(origin)
    shutil.rmtree(build / "_deps" / "eagerpipe-src")

    ranks = [prefix / "bin" / "eagerpipe-ranks", 2]
    fetched = train([*ranks, build / "custom_schedule"], tmp_path, "--schedule", "waves").ok()
    assert fetched.column("loss") == pytest.approx(run("train", *STEPS).ok().column("loss"), 1e-5)

    # Two real builds of one version.
    other = on_rank(1, f'set -- "{examples}/custom_schedule" "${{@:2}}"')
    assert "need the same build" in train([*ranks, *other, build / "custom_schedule"], tmp_path).err
