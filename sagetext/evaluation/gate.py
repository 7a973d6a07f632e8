"""The gate: a model gets new traffic only once it has answered the evaluation well enough."""

import contextlib
import functools
from collections.abc import Callable, Mapping

from sagetext.account.aws.failures import aws_errors
from sagetext.account.deployment import find_deployment
from sagetext.account.releases.change import Change
from sagetext.account.releases.staging import Staging
from sagetext.account.releases.unproven import Live, Unproven
from sagetext.client.direct import Reach
from sagetext.contract.attributes import MAIN_MODEL
from sagetext.contract.errors import SagetextError
from sagetext.evaluation.answering import Answered
from sagetext.evaluation.report import Report
from sagetext.evaluation.run import Evaluation
from sagetext.evaluation.statistics import FEWEST_ROWS
from sagetext.evaluation.subjects import Subject, at_url
from sagetext.settings import Settings
from sagetext.settings.evaluation import EvaluationSettings


@aws_errors()
def run_gate(
    table: EvaluationSettings,
    change: Change,
    context: Mapping[str, str],
    url: str | None,
    say: Callable[[str], None],
) -> Report | None:
    """None where there is nothing to judge. It never changes the API or a live model.

    If the report has failures, or this raises, every endpoint that it started is gone again.
    """
    live = Live(change)
    unproven = list(live.unproven())
    # Any full deploy finds a fault in the file, but none may hold up the revoking of a key.
    evaluation = _checked(table, change.settings) if unproven or not change.only else None
    if not (unproven and evaluation):
        say("Gate: no model gets traffic that it has not had, so none is evaluated.")
        return None
    up, image = live.is_up(MAIN_MODEL), live.last_image(MAIN_MODEL)
    if change.only and not (up and all(live.is_up(each.model.names.model) for each in unproven)):
        raise SagetextError("A model to evaluate has no endpoint. Leave out --only api.")
    main_changes = unproven[0].model.names.is_main
    # On a first deploy, the new main model is the one that the others must match.
    compare = bool(up or image or (main_changes and unproven[1:]))
    if not compare and table.at_least is None:
        say(
            "warning: the gate has no earlier model to compare with, so it passes this one. "
            "at_least in [evaluation] would set a floor."
        )
        return None

    with (
        Staging(change, context, say) as staging,
        contextlib.closing(_Trial(evaluation, change, staging, url, say)) as trial,
    ):
        # It goes first, so that a wrong key or a spent quota costs no instance.
        name = f"{MAIN_MODEL} (before)" if main_changes and not unproven[0].live_as else MAIN_MODEL
        if up:
            trial.at_url(name, MAIN_MODEL, change.settings)
        elif image:
            with staging.stand_in(change.settings, image) as before:
                trial.at_endpoint(name, before)
        baselines = len(trial.answered)
        for each in unproven:
            trial.of(each, routed=each.model.names.model in live.shares)
        report = evaluation.score(trial.answered)
        report = evaluation.judge(report, [*report.models][baselines:], compare=compare)
        if not report.failures:
            staging.keep()
    return report


def _checked(table: EvaluationSettings, settings: Settings) -> Evaluation:
    evaluation = Evaluation(table, settings, settings.folder)
    dataset = evaluation.dataset
    if (rows := dataset.rows - dataset.bad_rows) < FEWEST_ROWS and table.at_least is None:
        raise SagetextError(
            f"{dataset.path} has {rows} usable rows, and with fewer than {FEWEST_ROWS} no model "
            "can be shown to be worse. Add rows, or set at_least in [evaluation]."
        )
    return evaluation


class _Trial:
    """Has each model answer the rows where it can be reached, and adds that to `answered`."""

    def __init__(
        self,
        evaluation: Evaluation,
        change: Change,
        staging: Staging,
        url: str | None,
        say: Callable[[str], None],
    ) -> None:
        self._evaluation, self._change, self._staging = evaluation, change, staging
        self._url, self._say = url, say
        self.answered: list[Answered] = []

    def close(self) -> None:
        for each in self.answered:
            each.discard()

    def of(self, unproven: Unproven, *, routed: bool) -> None:
        model, name = unproven.model, unproven.model.names.model
        if unproven.live_as:
            self.at_url(unproven.live_as if model.names.is_main else name, unproven.live_as, model)
            return
        with contextlib.ExitStack() as stack:
            if unproven.needs_endpoint and (routed or model.is_guest):
                model = stack.enter_context(self._staging.stand_in(model))
            elif unproven.needs_endpoint:
                model = self._staging.in_place(model)
            self.at_endpoint(name, model)

    def at_url(self, name: str, live_name: str, model: Settings) -> None:
        client = self._live_api.client(live_name)
        self._answer(Subject(name, functools.partial(at_url, client), model))

    def at_endpoint(self, name: str, model: Settings) -> None:
        # It imports the CDK, which a gate with nothing to start need not wait for.
        from sagetext.evaluation.unrouted import at_endpoint

        self._answer(
            Subject(name, functools.partial(at_endpoint, self._change.session, model), model)
        )

    @functools.cached_property
    def _live_api(self) -> Reach:
        deployment = find_deployment(self._change.session, self._change.settings.name)
        return Reach(deployment, self._url, self._say)

    def _answer(self, subject: Subject) -> None:
        if any(each.subject.name == subject.name for each in self.answered):
            return
        # The next deploy may ship anything under this name, so nothing is resumed.
        self.answered.append(self._evaluation.answer(subject, resume=False))
