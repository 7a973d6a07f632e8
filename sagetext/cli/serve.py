from sagetext.cli.options import Context, Model, Port, Precision, read_settings
from sagetext.cli.signals import unwind_on_signals


def serve(
    port: Port = 8080, model: Model = None, precision: Precision = None, context: Context = None
) -> None:
    """Run the container's server alone on 127.0.0.1, with no gateway in front.

    Prints its URL once the model is loaded. Ctrl-C lets the open requests finish.

    Example: sagetext serve --model distilbert/distilgpt2 --port 8080
    """
    from sagetext.cli.model_setup import prepare_for_serving
    from sagetext.server.options import ServerOptions
    from sagetext.server.web import running

    settings = read_settings(context, model=model, precision=precision).with_current_adapters()
    with unwind_on_signals():
        options = ServerOptions.from_environment(prepare_for_serving(settings, with_guests=True))
    running.serve(options, "127.0.0.1", port, on_ready=lambda url: print(url, flush=True))
