import click

from replaycert.terminal import options


@click.command()
@click.argument("prompt")
@click.argument("answer")
@options.model
@options.output
def surprise(prompt, answer, model, as_json):
    from replaycert import Cell
    from replaycert.engine.loading.source import ModelSource
    from replaycert.protocols.lifecycle.session import Draft, Places, open_session
    from replaycert.protocols.lifecycle.step_runner import run_steps
    from replaycert.protocols.lifecycle.study_report import conclude_and_report
    from replaycert.protocols.lifecycle.view import conduct

    from .measure import make_measure
    from .plan import SurprisePlan
    from .report import present

    def study(on_progress):
        source = ModelSource(model)
        plan = SurprisePlan(model=source.name, cells=1)
        draft = Draft(plan, [[Cell(prompt=prompt, target=answer)]], "one prompt")
        with open_session(draft, Places(out=None, store=None, key_file=None)) as session:
            run_steps(session, source, make_measure, on_progress)
            return conclude_and_report(session, present)

    return conduct(study, as_json)


COMMANDS = ()
STUDY_COMMANDS = (surprise,)
