import pytest

from sagetext.lifecycle.names import DEPLOYMENT_TAG
from sagetext.proxy.messages import Reply
from sagetext.proxy.web import WebServer

IDENTITY = "<Account>123456789012</Account><Arn>arn:aws:iam::123456789012:user/test</Arn>"


def query_reply(action, content):
    xml = f"<{action}Response><{action}Result>{content}</{action}Result></{action}Response>"
    return Reply(200, xml.encode(), "text/xml")


@pytest.fixture
def deployed(monkeypatch):
    """`deployed(Url=..., Auth=...)` gives demo-gpt2's API stack. A key's value is `ID-value`."""
    outputs = {"Resource": "gettext", "KeyIdDefault": "default", "KeyIdPartner": "partner"}

    def answer(request):
        if request.path.startswith("/apikeys/"):
            return Reply.of_json({"value": request.path.removeprefix("/apikeys/") + "-value"})
        if b"GetCallerIdentity" in request.body:
            return query_reply("GetCallerIdentity", IDENTITY)
        if b"StackName=demo-gpt2-Api" not in request.body:
            error = "<Code>ValidationError</Code><Message>Stack does not exist</Message>"
            return Reply(400, f"<ErrorResponse><Error>{error}</Error></ErrorResponse>".encode())
        members = "".join(
            f"<member><OutputKey>{key}</OutputKey><OutputValue>{value}</OutputValue></member>"
            for key, value in outputs.items()
        )
        stack = (
            f"<StackStatus>CREATE_COMPLETE</StackStatus><Outputs>{members}</Outputs>"
            f"<Tags><member><Key>{DEPLOYMENT_TAG}</Key><Value>demo-gpt2</Value></member></Tags>"
        )
        return query_reply("DescribeStacks", f"<Stacks><member>{stack}</member></Stacks>")

    with WebServer(answer) as aws:
        monkeypatch.setenv("AWS_ENDPOINT_URL", aws.url)
        yield outputs.update


@pytest.fixture
def west_url(stage_for, serve_engine, scripted_engine):
    """The whole path to a model that answers " West and Streets" to anything."""
    return stage_for(serve_engine(scripted_engine([2688, 290, 27262])))
