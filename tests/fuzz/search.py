"""One seeded run of Hypothesis: checks cases until one fails, and shrinks that one."""

import contextlib
import faulthandler
import hashlib
import multiprocessing
import re
import signal
import traceback
from dataclasses import dataclass, field

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis.internal.conjecture.providers import AVAILABLE_PROVIDERS

from brograph.ir.bodies import bodies_of
from brograph.ir.node import PRIMITIVES
from brograph.ir.passes.pipeline import after_each_pass
from brograph.ir.text import print_graph
from fuzz.cases import cases
from fuzz.checking import check, graph_of

HANG_SECONDS = 300
GRAPH_HEADING = "\n# Its graph:\n"
# Hypothesis mutates earlier cases only for the backend of its own name. Half of those mutants are the same program and
# the rest are close to it, so under another name a run of one size covers much more. Shrinking is not affected.
AVAILABLE_PROVIDERS["unmutated"] = AVAILABLE_PROVIDERS["hypothesis"]


@dataclass
class Findings:
    # A digest of each different program that ran, and of those among them that both sides refused.
    ran: set = field(default_factory=set)
    refused: set = field(default_factory=set)
    # The primitives in those programs, as traced or after any pass.
    reached: set = field(default_factory=set)
    failures: list = field(default_factory=list)

    def add(self, other):
        self.ran |= other.ran
        self.refused |= other.refused
        self.reached |= other.reached
        self.failures += other.failures

    @property
    def missed(self):
        # Tracing turns every constant into an input.
        return sorted(set(PRIMITIVES) - self.reached - {"constant"})


class Stop(Exception):
    """Ends a run of `each_case`."""


def each_case(visit, count, seed, shrink=False):
    """Calls `visit` with up to `count` cases. If it raises `Stop`, its last call is with the smallest such case."""

    @hypothesis.seed(seed)
    @hypothesis.settings(
        backend="unmutated",
        max_examples=count,
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
        verbosity=Verbosity.quiet,
    )
    @hypothesis.given(cases())
    def run(case):
        visit(case)

    with contextlib.suppress(Stop):
        run()


def primitives_in(case):
    traced = graph_of(case)
    graphs, names = list({traced, *(graph for _, graph, _ in after_each_pass(traced))}), set()
    for graph in graphs:
        names.update(node.name for node in graph.nodes)
        graphs += [body.graph for node in graph.nodes for body in bodies_of(node)]
    return names


def verdict(case):
    """What went wrong, as text, or else whether values were compared."""
    try:
        return check(case)
    except AssertionError as error:
        return str(error) or traceback.format_exc()
    except Exception:
        return traceback.format_exc()


def verdict_of_a_child(case):
    """As `verdict`, in a forked process. That is slower, but makes a crash or a hang a failure like any other."""

    def judge():
        faulthandler.disable()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(HANG_SECONDS)
        sender.send(verdict(case))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=judge)
    child.start()
    sender.close()
    with receiver:
        try:
            return receiver.recv()
        except EOFError:
            child.join()
            return f"the process died of {signal.Signals(-child.exitcode).name}"
        finally:
            child.join()


def _report(case, fault):
    try:
        text = re.sub(r' @ ".*":\d+', "", print_graph(graph_of(case)))
    except Exception as error:
        text = f"# none, since tracing raises {error!r}"
    return f"{fault}\n{case!r}{GRAPH_HEADING}{text}"


def search(count, seed, judge=verdict, shrink=True, reached=()):
    """`reached` names the primitives that need not be looked for again."""
    findings, verdicts, last_failure = Findings(reached=set(reached)), {}, []

    def visit(case):
        # Many different draws end as the same case, above all while shrinking.
        text = repr(case)
        if text not in verdicts:
            verdicts[text] = judge(case)
        if not last_failure:
            digest = hashlib.sha256(str(case.program).encode()).digest()[:12]
            findings.ran.add(digest)
            if verdicts[text] is False:
                findings.refused.add(digest)
            elif verdicts[text] is True and findings.missed:
                findings.reached |= primitives_in(case)
        if isinstance(verdicts[text], str):
            last_failure[:] = case, verdicts[text]
            raise Stop

    try:
        each_case(visit, count, seed, shrink)
    except Exception:
        # An op raised something other than a refusal, or a step has a fault.
        findings.failures.append(f"no program could be drawn:\n{traceback.format_exc()}")
    if last_failure:
        findings.failures.append(_report(*last_failure))
    return findings
