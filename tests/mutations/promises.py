"""For each promise of docs/guarantees.md, a fault that breaks it and the tests that must notice."""

from tests.mutations.faults import Fault

STATE, SHAPES, DEVICES = "contract/test_state", "contract/test_shapes", "contract/test_devices"
PRECISION, PROPERTIES = "contract/test_precision", "contract/test_properties"
OPTIONS, SOM, SYNC = "contract/test_options", "routing/test_som", "routing/test_sync"


def breaches(kind, *rows):
    """Each row has how its promise starts, the tests' files, how their names start, and the fault."""
    return [
        Fault(file, tests, f"{kind}: {promise}", old, new, names)
        for promise, tests, names, file, old, new in rows
    ]


# fmt: off
# ruff: noqa: E501
BREACHES = [
    *breaches("a layer's promise",
        ("several forwards", STATE, "two_forwards", "ops/update.py", "return parents, skipped", "return state.parents, skipped"),
        ("eval, or", STATE, "eval_and_frozen_keep", "routing/som.py", "updating = self.training and not self.frozen", "updating = self.training"),
        ("`no_grad`", STATE, "only_eval_and_frozen_stop", "routing/som.py", "updating = self.training", "updating = torch.is_grad_enabled() and self.training"),
        ("save and resume", STATE, "training_resumes", "routing/som_rule.py", '"parents", widen(parents))', '"parents", widen(parents), persistent=False)'),
        ("inf or NaN", STATE, "a_bad_value_shows", "ops/update.py", "torch.where(sound, parents, start)", "parents"),
        ("an update that would", "routing/test_map_guards", "one_huge_value a_diverging_map", "ops/update.py", "limit = REACH * typical", "limit = torch.inf * typical"),
        ("an empty batch", STATE, "empty_batch", "ops/update.py", "torch.where(voted.unsqueeze(-1),", "torch.where(voted.unsqueeze(-1) | True,"),
        ("long runs", STATE, "no_graph_or_tensor", "votes/base.py", "self.detach()._parts(", "self._parts("),
        ("idle parents", SOM, "wins_are_counted", "routing/som.py", "self.win_counts == 0", "self.win_counts != 0"),
        ("derivatives", PROPERTIES, "first_and_second", "ops/registration.py", "if torch.is_grad_enabled() or not (", "if not ("),
        ("setting an option, such", OPTIONS, "a_new_value every_argument", "_options.py", "value = option.check(name, value, *option.limits, **option.keywords)", "pass"),
        ("setting an option that is built in", OPTIONS, "a_fixed_option", "_options.py", "if option.fixed and", "if False and"),
        ("hooks", "layers/test_capsule", "hooks_run", "layers/capsule.py", "and not (module._forward_hooks or module._forward_pre_hooks)", ""),
        ("autocast", PRECISION, "autocast_trains autocast_does_not_reach", "_precision.py", "if autocasting(device) else", "if False else"),
        ("`.half()`", PRECISION, "casts_never_round", "routing/som_rule.py", "before.to(self.parents.device, torch.float32)", "self.parents.float()"),
        ("`squash`", "functional/test_norms", "values_and_gradients_are_finite zero_maps_to_zero", "ops/norms.py", "squared.clamp_min(floor).sqrt()", "squared.sqrt()"),
        ("ties", "functional/test_som", "ranks_are_true_ranks", "ops/winners.py", "tied.eq_(tied.amax(-2, keepdim=True).clamp_min(1))", "tied.gt_(0)"),
        ("masks", f"{PROPERTIES} {SHAPES}", "a_masked_child what_a_masked_child", "votes/base.py", "torch.where(mask[(..., *[None] * (x.dim() - mask.dim()))], x, 0.0)", "x * mask[(..., *[None] * (x.dim() - mask.dim()))]"),
        ("order", PROPERTIES, "the_order_of_children", "votes/stored.py", "self._votes.sum(1)", "self._votes[:, 1:].sum(1)"),
        ("batches in eval", SHAPES, "in_eval_a_sample", "votes/stored.py", "self._votes.sum(1)", "self._votes.sum(1) + self._votes.mean()"),
        ("strided", SHAPES, "memory_layout axes_of_size_one", "votes/stored.py", "points = self._votes.squeeze(2)\n        found", "points = self._votes.squeeze()\n        found"),
        ("`device=`", DEVICES, "device_and_dtype", "routing/som_rule.py", "self.dim, device=device,", "self.dim,"),
        ("bad input", SHAPES, "bad_input_is_named", "_checks.py", "if not fits:", "if False:"),
    ),
    *breaches("a promise to many processes",
        ("the map", SYNC, "ddp_equals", "ops/sync.py", "    dist.all_reduce(packed)", "    dist.all_reduce(packed, dist.ReduceOp.MAX)"),
        ("communication", SYNC, "one_all_reduce", "ops/sync.py", "    dist.all_reduce(packed)", "    dist.all_reduce(packed), dist.all_reduce(packed.clone())"),
        ("ranks that start", SYNC, "ranks_that_start_apart", "ops/sync.py", "parents if dist.get_rank() == 0 else torch.zeros_like(parents)", "parents / 2"),
        ("a NaN on one rank", SYNC, "a_nan_on_one_rank_skips", "ops/sync.py", "    dist.all_reduce(packed)", "    dist.all_reduce(packed.nan_to_num_())"),
        ("`start_maps`", SYNC, "starting_and_reviving a_node_is_idle_only", "maps/starting.py", "Ranks(sync, router.parents.device).add(", "Ranks(False, router.parents.device).add("),
    ),
    *breaches("a promise to compilers",
        ("`torch.compile`", "contract/test_compile", "compiles_whole", "ops/update.py", "if not (free_to_read(peak) and float(peak) <= REACH):", "if not float(peak) <= REACH:"),
        ("`torch.export`", "contract/test_export", "exports_saves", "ops/recomputation.py", "if exporting():", "if False:"),
        ("ONNX", "contract/test_export", "onnxruntime_matches", "ops/recomputation.py", "if exporting():", "if False:"),
    ),
]
# fmt: on
