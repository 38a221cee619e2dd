import click

from replaycert.terminal import options


@click.command()
@click.argument("prompt")
@click.argument("answer")
@options.model
@options.output
def surprise(prompt, answer, model, revision, as_json):
    from replaycert import Cell
    from replaycert.protocols.frame.command import conduct
    from replaycert.protocols.frame.report import conclude_and_report
    from replaycert.protocols.frame.session import Draft
    from replaycert.protocols.frame.step_runner import run_steps
    from replaycert.protocols.frame.study_model import StudyModel

    from .measure import MEASURER
    from .plan import SurprisePlan
    from .report import present

    def draft(source):
        plan = SurprisePlan(model=source.name, cells=1)
        return Draft(plan, [[Cell(prompt=prompt, target=answer)]], "one prompt")

    def study(on_progress):
        with StudyModel(model, revision).open(draft, out=None) as opened:
            run_steps(opened, MEASURER, on_progress)
            return conclude_and_report(opened.session, present)

    return conduct(study, as_json)


COMMANDS = ()
STUDY_COMMANDS = (surprise,)
