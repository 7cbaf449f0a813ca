from fedgraph.cli.jobs import Job
from fedgraph.cli.runs import open_run
from fedgraph.federation.serving import Hosting, serve
from fedgraph.report.prometheus import serve_run_metrics
from fedgraph.settings import pick


def run(job: Job) -> None:
    with open_run(job) as opened:
        if job.config["metrics"]:
            opened.folder.watchers.append(serve_run_metrics(str(job.config["metrics"])))
        serve(pick(Hosting, opened.config), opened.settings, opened.folder, opened.start)
