"""`kernelize`: switching a loaded transformers model to our layers.

`kernels.kernelize` would reset every layer missing from our mapping, needs to be told where this bundle came from, and
cannot reach latent attention or the model's inputs, which have no hook.
"""

from torch import nn

from .... import layers
from ..upstream import patch
from . import survey
from .blocks import WholeBlock
from .checked_models import family
from .context_parallel import Attention, Head
from .guards import Backbone, Block, UpstreamBackbone
from .hooked_functions import hook_of, shared_functions
from .report import Report
from .subclasses import Replacement, Role, is_switched, switch_function, switch_module
from .survey import Finding


def _is_within(name: str, parent: str) -> bool:
    return not parent or name == parent or name.startswith(f"{parent}.")


def _guards(findings: list[Finding], ours: list[Finding]) -> list[tuple[Finding, Backbone]]:
    """A guard for the innermost backbone round each module that we serve. One that refuses packed batches also goes on
    the models round that backbone, since some, such as Mamba's, do not hand the packing down."""
    backbones = [finding for finding in findings if survey.is_backbone(finding.module)]
    nests = {tuple(b.name for b in backbones if _is_within(finding.name, b.name)) for finding in ours} - {()}
    by_name, guards = {backbone.name: backbone for backbone in backbones}, {}
    for *outer, name in sorted(nests):
        guards[name] = guard = survey.guard_for(by_name[name], [f for f in findings if _is_within(f.name, name)])
        guards |= dict.fromkeys(outer if guard.obstacle else (), guard)
    return [(by_name[name], guard) for name, guard in guards.items()]


def _role(finding: Finding) -> Role | None:
    if finding.layer:
        return Replacement(finding.layer)
    if finding.is_whole_block:
        return WholeBlock(str(family(finding.module)), layers.FusedRMSNormGated)
    if finding.functions and (finding.obstacle or hook_of(finding.module)):
        return Block(finding.obstacle)
    return None


def _for_context_parallel(
    findings: list[Finding], guards: list[tuple[Finding, Backbone]]
) -> list[tuple[Finding, Role]]:
    """The attention inside each backbone that a context can reach, and the models round it that compute a loss."""
    roles: list[tuple[Finding, Role]] = []
    for backbone, guard in guards:
        if not guard.obstacle and not guard.unshardable:
            roles += [(f, Attention()) for f in findings if f.is_plain_attention and _is_within(f.name, backbone.name)]
            outer = [f for f in findings if _is_within(backbone.name, f.name) and family(f.module)]
            roles += [(f, Head()) for f in outer if survey.has_loss(f.module)]
    return roles


def _about_packing(findings: list[Finding], guards: list[tuple[Finding, Backbone]]) -> str:
    obstacles = [*(guard.obstacle for _, guard in guards), *(finding.obstacle for finding in findings)]
    if any(obstacles):
        return f"A packed batch is refused: its sequences would mix in {next(filter(None, obstacles))}."
    if guards:
        return "The sequences of a packed batch are kept apart."
    return "This is part of a model, so a packed batch must come with cu_seq_lens_q or seq_idx."


def _switch_upstream(findings: list[Finding]) -> Report:
    """For a model that is built from an installed flash-linear-attention."""
    is_new, patched = not patch.is_patched(), patch.patch_fla()
    report = Report(
        replaced={f.name: f.upstream_functions for f in findings if f.upstream_functions},
        packing="A packed batch must come with cu_seqlens.",
        upstream=patched.version,
        _undos=[patched.undo] * is_new,
    )
    for finding in findings:
        if survey.is_backbone(finding.module) and not is_switched(finding.module):
            report._undos.append(switch_module(finding.module, UpstreamBackbone(finding.title)))
    return report


def kernelize(model: nn.Module) -> Report:
    """Switch a transformers model, or a part of one, to this bundle's layers, in place.

    They serve every device, training, inference and `torch.compile`, so one call is enough. Other modules are left as
    they are. A model that is built from an installed flash-linear-attention gets `patch_fla()` instead. Nothing is
    changed if this raises.

    Returns:
        A report: print it, read its `replaced` and `left_alone`, or call its `undo()`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"kernelize: model must be a torch.nn.Module, got {type(model).__name__}")
    findings = [survey.examine(name, module) for name, module in model.named_modules()]
    ours = [finding for finding in findings if finding.layers or finding.is_checked_latent_attention]
    left_alone = {finding.name: finding.left_alone for finding in findings if finding.left_alone}
    if not ours and any(finding.upstream_functions for finding in findings):
        return _switch_upstream(findings)
    if not ours:
        raise ValueError(
            f"kernelize: {type(model).__name__} has no delta rule, causal convolution, gated norm or latent attention "
            "that this bundle can replace" + "".join(f"; {name}: {why}" for name, why in list(left_alone.items())[:1])
        )
    guards = _guards(findings, ours)
    report = Report(
        replaced={f.name: [layer.__name__ for layer in f.layers] for f in ours if f.layers},
        whole_blocks=[f.name for f in ours if f.is_whole_block],
        left_alone=left_alone,
        packing=_about_packing(findings, guards),
        process_wide=any(f.functions and shared_functions(f.module) for f in ours),
    )

    for finding, role in [
        *((finding, _role(finding)) for finding in ours),
        *guards,
        *_for_context_parallel(findings, guards),
    ]:
        if role and not is_switched(finding.module):
            report._undos.append(switch_module(finding.module, role))
    for finding in ours:
        for function, layer in finding.functions:
            if not is_switched(function):
                report._undos.append(switch_function(function, str(hook_of(function)), layer))
    return report
