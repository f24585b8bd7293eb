"""When one half of a pair fails, the router must end the other."""

from collections.abc import Iterator

from kvfence.catalog.explanations import Explanation
from kvfence.check.facts import Node
from kvfence.check.inventory import Inventory
from kvfence.check.rules.helpers.guard_coverage import admits_for_both
from kvfence.check.rules.helpers.nodes import PAIR, role
from kvfence.check.rules.helpers.routers import behaviour, title
from kvfence.check.rules.helpers.settings import switch
from kvfence.check.rules.rule import Fail, Inconclusive, Pass, Result, Rule
from kvfence.findings import Severity


def check(inventory: Inventory) -> Iterator[Result]:
    for deployment in inventory.deployments:
        paired = [node for node in deployment.engines if role(node) in PAIR]
        protected = admits_for_both(paired)
        for router in deployment.routers:
            if paired or any(
                switch(router, flag).value
                for flag in ("pd_disaggregation", "vllm_pd_disaggregation")
            ):
                yield _judge(router, protected)


def _judge(router: Node, protected: bool) -> Result:
    if protected:
        return Pass(router, "A guard does admission on both roles.")
    known, name = behaviour(router), title(router)
    if known is None or known.cancels is None:
        return Inconclusive(
            router,
            f"It is not known whether {name} cancels decode when prefill refuses a request.",
            "Pin the router's image to a release. To see what it does with a refused prompt, run "
            "`kvfence audit ROUTER_URL --probe length-boundary`.",
        )
    if known.cancels:
        return Pass(router, f"Both halves of a failed pair are ended by {name}.")
    flag = router.flags.get("mini_lb") if known.mini_lb else router.version
    return Fail(
        router,
        f"When prefill refuses {known.only or 'a request'}, {name} leaves decode waiting with "
        "its pages reserved, and the client hangs.",
        "Run the kvfence guard on both roles with admission and seals, and add their logs, or keep "
        "prompts that prefill would refuse from the router (pool-below-context) and waive this. "
        "No router that was measured ends every pair.",
        [flag.at if flag else None],
    )


RULE = Rule(
    "router-pair-cancel",
    Severity.MEDIUM,
    check,
    Explanation(
        title="The router leaves one half of a failed pair running",
        text="""
        When prefill refuses a request, decode keeps its pages reserved until it times out, unless
        the router cancels it. sglang-router up to 0.3.2 and `--mini-lb` do not cancel it, nor does
        smg 1.13.0 for a streamed request. A router or release that was never measured is
        inconclusive.

        On SGLang the rule passes if the guard is in force, with admission and seals, on every node
        of both roles. On vLLM the guard does not end the request on the other node.
        """,
        remedy="Keep prompts that prefill would refuse from the router; then waive the finding.",
        controls=("AIS-14",),
        threats=("late-writes",),
        order=140,
    ),
    skipped="The inputs show no router in front of disaggregated nodes.",
)
