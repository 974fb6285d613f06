"""Each private API that we use still does what we use it for."""

import re
import types
import warnings
from typing import NamedTuple
from unittest import mock

import fla_bundle as fla
import pytest
import torch
from fla_bundle.native.runtime import compat, launch
from fla_bundle.native.runtime.tracing import Trace
from support.bundle import PACKAGE
from support.targets import TRITONS, compile_elsewhere, meta
from torch.utils.flop_counter import FlopCounterMode


def every_triton(test):
    return pytest.mark.targets(pytest.mark.parametrize("triton", TRITONS)(test))


def test_no_other_file_uses_a_private_api():
    private = r"\b(?:torch|triton)(?:\.\w+)*\._[a-zA-Z]|triton\.(?:backends|runtime)|\._forward_|\.packed_metadata"
    files = [PACKAGE / "layers.py", *(PACKAGE / "native").rglob("*.py")]
    assert [file.name for file in files if re.search(private, file.read_text(encoding="utf-8"))] == ["compat.py"]


@pytest.mark.filterwarnings("ignore:`torch.jit.trace", "ignore::torch.jit.TracerWarning")
def test_modes_transforms_and_tracers_intercept():
    seen = []

    def look(x):
        seen.append(compat.is_intercepted())
        return x + 1

    look(torch.ones(1))
    with FlopCounterMode(display=False):
        look(torch.ones(1))
    torch.vmap(look)(torch.ones(1))
    torch.jit.trace(look, torch.ones(1), check_trace=False)
    assert seen == [False, True, True, True]


@pytest.mark.gpu
def test_the_getters_follow_the_current_stream():
    current_device, current_stream = compat.cuda_getters()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert (current_device(), current_stream(stream.device_index)) == (stream.device_index, stream.cuda_stream)


def test_autograd_works_inside_a_custom_op():
    @torch.library.custom_op("fla_tests::slope", mutates_args=())
    def slope(x: torch.Tensor) -> torch.Tensor:
        with compat.autograd_enabled():
            leaf = x.detach().requires_grad_()
            return torch.autograd.grad(leaf.square().sum(), leaf)[0]

    assert slope(torch.ones(2)).tolist() == [2, 2]


def test_assertions():
    compat.assert_on_device(torch.tensor(True), "it fails")
    compat.assume(True)
    with pytest.raises(RuntimeError, match="it fails"):
        compat.assert_on_device(torch.tensor(False), "it fails")
    with pytest.raises(RuntimeError):
        compat.assume(False)


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_modules_hooks_are_found(register):
    module = torch.nn.Identity()
    assert not compat.has_hooks(module)
    getattr(module, register)(print)
    assert compat.has_hooks(module)


def small_facts(hardware):
    from triton import knobs
    from triton.tools.ragged_tma import create_ragged_descriptor

    assert compat.triton_release()[:2] == hardware.triton and len(compat.triton_release()) == 3
    assert not compat.is_interpreting()
    assert all(map(callable, compat.gluon_copies()))
    theirs = create_ragged_descriptor(meta(100, 4, 128).transpose(0, 1), [1, 64, 128], ragged_dim=1)
    assert compat.ragged_view(4, 128, 128, 512) == (theirs.shape, theirs.strides)
    hooks_are_set = compat.launch_hook_detector()
    assert not hooks_are_set()
    knobs.runtime.launch_exit_hook.add(print)
    assert hooks_are_set()
    knobs.runtime.launch_exit_hook = None
    assert not hooks_are_set()
    knobs.runtime.launch_enter_hook = print
    assert hooks_are_set()


@every_triton
def test_versions_copies_ragged_descriptors_and_hooks(triton):
    compile_elsewhere("sm90", small_facts, triton=triton)


class Pair(NamedTuple):
    base: object
    step: object
    count: object


def direct_launch(hardware, with_descriptor):
    """Triton's own launcher, on a driver that only takes notes."""
    import triton
    import triton.language as tl
    from support.small_kernel import small_kernel
    from triton.backends.nvidia import driver

    in_c, utils = mock.Mock(), triton.runtime.driver.active.utils
    utils.launch = in_c
    utils.fill_tma_descriptor = utils.fill_tma_descriptor_tiled = lambda *given: repr(given)
    matrix = torch.empty(40, 64, dtype=torch.bfloat16)

    def arguments(matrix):
        tiles = launch.Descriptor(matrix, list(matrix.shape), [64, 1], [16, 64]) if with_descriptor else None
        return Pair(matrix, matrix.stride(0), tl.constexpr(3)), tiles, matrix.shape[0], 0.5

    for_triton = list(map(launch._for_triton, arguments(matrix)))
    built = small_kernel.run(*for_triton, grid=(7,), warmup=True, SIZE=16, launch_pdl=True)
    with mock.patch.multiple(
        driver, compile_module_from_src=lambda **_: utils, library_dirs=list, PyKernelArg=dict, create=True
    ):
        run = driver.CudaLauncher(built.src, built.metadata)
    compiled = types.SimpleNamespace(run=run, function=11, packed_metadata=(4, 1), metadata=built.metadata)
    assert [each.is_specialised for each in compat.parameters(small_kernel)][2:4] == [False, True]

    trace, getters = Trace(), (lambda: None, lambda index: 5)
    with (
        mock.patch.object(launch, "start", lambda *_: compiled),
        mock.patch.object(compat, "cuda_getters", lambda: getters),
    ):
        launch.launch(small_kernel, matrix.device, (7,), *arguments(*trace.inputs([matrix])), SIZE=16, launch_pdl=True)
    with mock.patch.object(torch.cuda, "is_current_stream_capturing"):
        trace.program(None, print)([matrix])
    run(7, 1, 1, 5, 11, (4, 1), None, None, None, *for_triton, 16)

    def plain(arg):
        return (
            list(map(plain, arg)) if isinstance(arg, (tuple, list)) else arg.data_ptr() if torch.is_tensor(arg) else arg
        )

    ours, theirs = (plain(call.args) for call in in_c.call_args_list)
    assert ours == theirs
    assert ("[40, 64], [64, 1], 0)" in repr(ours)) == with_descriptor
    run.global_scratch_size = 128
    assert compat.launcher_of(compiled) is None


@every_triton
@pytest.mark.parametrize("with_descriptor", [False, True])
def test_a_replay_makes_the_call_into_c_that_tritons_launcher_makes(triton, with_descriptor):
    compile_elsewhere("sm90", direct_launch, with_descriptor, triton=triton)


def chunked(name):
    q, scalars = meta(1, 100, 4, 128), meta(1, 100, 4)
    getattr(fla, name)(q, q, q, q if name == "chunk_kda" else scalars, scalars, use_qk_l2norm_in_kernel=True)


def note_cache_keys(hardware, order, path):
    from triton import JITFunction

    with mock.patch.object(JITFunction, "run", autospec=True, return_value=None) as run:
        for name in order:
            chunked(name)
    keys = sorted({(call.args[0].__name__, call.args[0].cache_key) for call in run.call_args_list})
    assert len(keys) > 4
    with open(path, "a", encoding="utf-8") as file:
        print(keys, file=file)


@every_triton
def test_a_kernels_cache_key_does_not_depend_on_what_ran_before_it(triton, tmp_path):
    order = ["chunk_gated_delta_rule", "chunk_kda"]
    for names in order, order[::-1]:
        compile_elsewhere("sm90", note_cache_keys, names, str(tmp_path / "keys"), triton=triton)
    first, second = (tmp_path / "keys").read_text(encoding="utf-8").splitlines()
    assert first == second


def compile_with_a_hook(hardware):
    from support.mla import meta_inputs
    from triton import knobs

    names = []
    knobs.runtime.jit_post_compile_hook = lambda fn, **_: names.append(fn.name)
    chunked("chunk_gated_delta_rule")
    fla.mla_decode_fwd(**meta_inputs())
    assert {"chain", "combine"} <= set(names)


@every_triton
def test_a_compile_hook_can_write_our_constexprs_as_json(triton):
    compile_elsewhere("sm90", compile_with_a_hook, triton=triton, only=("chain", "combine"))


def compile_with_warnings_as_errors(hardware):
    """Triton 3.9 warns of each launch that leaves fusion to its default."""
    from triton import knobs

    fused = []
    knobs.language.default_fp_fusion = False
    knobs.runtime.jit_post_compile_hook = lambda compile, **_: fused.append(compile["enable_fp_fusion"])
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        chunked("chunk_gated_delta_rule")
        with launch.diverted(launch.compile_only), mock.patch.object(torch.cuda, "device"):
            fla.rms_norm_gated(meta(2, 64), meta(2, 64), meta(64))
    assert fused == [True, True]


@every_triton
def test_multiplications_fuse_with_additions_whatever_tritons_default(triton):
    compile_elsewhere("sm90", compile_with_warnings_as_errors, triton=triton, only="chain")
