"""The REST interface, one definition a route. Servers bind to these, and the client calls them."""

from typing import Any, Generic, TypeVar

from tycoon_core.messages import (
    accounts,
    advice,
    events,
    hosts,
    inputs,
    invitations,
    jobs,
    policy,
    settlement,
    specs,
    teams,
    usage,
)
from tycoon_core.signing import Signed

MSGPACK = "application/msgpack"
JSON = "application/json"
EVENT_STREAM = "text/event-stream"
MAX_BODY_BYTES = 48 << 20
LINK_PATH = "/v1/link"
CA_PATH = "/ca.pem"
DASHBOARD_PATH = "/dashboard"
DASHBOARD_AUDIENCE = "dashboard"
"""Of tokens that the broker takes only for the routes that the page needs."""

Reply = TypeVar("Reply")


class Route(Generic[Reply]):
    """`request` is the query of a GET and the body of anything else.

    `keyed` routes apply once per `Idempotency-Key`; all others can be repeated as they are. A `reply`
    of bytes is streamed, as `media`.
    """

    def __init__(
        self,
        line: str,
        summary: str,
        request: type[Any] | None,
        reply: type[Reply],
        *,
        keyed: bool = False,
        public: bool = False,
        media: str = "text/plain",
    ) -> None:
        self.method, self.path = line.split()
        self.summary = summary
        self.request = request
        self.reply = reply
        self.keyed = keyed
        self.public = public
        self.media = media


HEALTH = Route("GET /v1/health", "Succeeds once the service is ready", None, jobs.Health, public=True)

SUBMIT = Route("POST /v1/jobs", "Submit a job", specs.JobSpec, jobs.JobInfo, keyed=True)
JOBS = Route("GET /v1/jobs", "List jobs", jobs.JobsQuery, list[jobs.JobInfo])
JOB = Route("GET /v1/jobs/{id}", "Show a job, or wait for it", jobs.JobQuery, jobs.JobInfo)
BID = Route("PUT /v1/jobs/{id}/bid", "Change a job's bid", specs.BidRequest, jobs.JobInfo)
CANCEL = Route("POST /v1/jobs/{id}/cancel", "Stop a job; wait for it to see it end", None, jobs.JobInfo)
RERUN = Route(
    "POST /v1/jobs/{id}/rerun", "Run an array's unsuccessful tasks again", None, jobs.JobInfo, keyed=True
)
TASKS = Route("GET /v1/jobs/{id}/tasks", "List an array's tasks", jobs.TasksQuery, list[jobs.TaskInfo])
WHY = Route("GET /v1/jobs/{id}/why", "What holds a job back", None, advice.Explanation)
OUTLOOK = Route("GET /v1/jobs/{id}/outlook", "The market that a job faces", None, advice.Outlook)
OUTPUT = Route("GET /v1/jobs/{id}/output", "Read a job's output by pages", jobs.OutputQuery, jobs.OutputPage)
LOGS = Route("GET /v1/jobs/{id}/logs", "Stream a job's output as plain bytes", jobs.LogsQuery, bytes)
INPUT = Route("PUT /v1/jobs/{id}/input", "Write to a job's standard input", inputs.Input, inputs.Intake)
UPLOAD = Route(
    "GET /v1/jobs/{id}/upload", "Fetch a job's uploaded folder (its hosts)", inputs.UploadQuery, inputs.Upload
)
PREVIEW = Route(
    "GET /v1/jobs/{id}/preview", "What other bids would buy a job", events.PreviewQuery, list[events.Preview]
)
EVENTS = Route(
    "GET /v1/events", "Stream changes of jobs and hosts", events.EventsQuery, bytes, media=EVENT_STREAM
)
CHANGES = Route("GET /v1/changes", "Read the same events by pages", events.ChangesQuery, events.EventPage)
OVERVIEW = Route("GET /v1/overview", "Your credits, how long they last, and the teams", None, events.Overview)
HOSTS = Route("GET /v1/hosts", "List hosts and their prices", None, list[hosts.HostInfo])
HOST = Route("GET /v1/hosts/{name}", "Show a host", None, hosts.HostInfo)
PRICES = Route(
    "GET /v1/hosts/{name}/prices", "A host's recent prices", hosts.PricesQuery, list[hosts.PricePoint]
)
HOST_ADDRESSES = Route("GET /v1/addresses", "Each host's URL, by its name", None, dict[str, str])
ARREARS = Route("GET /v1/arrears/{name}", "The rent, in credits, that an account owes", None, float)
SCHEDULER = Route("GET /v1/scheduler", "Counts of placement's work", None, advice.SchedulerCounts)
CHANGE_HOST = Route(
    "PATCH /v1/hosts/{name}", "Drain, label or dedicate a host", hosts.HostChange, hosts.HostInfo
)
TEAM_USE = Route("GET /v1/team-use", "What each team's jobs have now", None, list[teams.TeamUse])
USAGE = Route(
    "GET /v1/usage", "Use and cost by user, team and period", usage.UsageQuery, list[usage.UsageLine]
)
QUOTE = Route("GET /v1/quote", "What each urgency would buy now", specs.Needs, list[advice.QuoteLine])
QUOTE_REQUEST = Route(
    "POST /v1/quote", "The same, also for a request or a deadline", specs.Wants, list[advice.QuoteLine]
)

ACCOUNTS = Route("GET /v1/accounts", "List accounts (administrators)", None, list[accounts.AccountInfo])
OPEN_ACCOUNT = Route(
    "POST /v1/accounts",
    "Open an account (administrators)",
    accounts.NewAccount,
    accounts.AccountInfo,
    keyed=True,
)
ACCOUNT = Route("GET /v1/accounts/{name}", "Show an account", None, accounts.AccountInfo)
CHANGE_ACCOUNT = Route(
    "PATCH /v1/accounts/{name}",
    "Change an account (administrators)",
    accounts.AccountChange,
    accounts.AccountInfo,
)
CLOSE_ACCOUNT = Route(
    "POST /v1/accounts/{name}/close",
    "End an account's income and key, and move its balance (administrators)",
    accounts.ClosingRequest,
    accounts.Closure,
    keyed=True,
)
OWNERS = Route("GET /v1/owners", "The owner of each host that has one", None, dict[str, str])
SET_OWNER = Route(
    "PUT /v1/hosts/{name}/owner",
    "Say who earns what jobs pay at a host (administrators)",
    accounts.Ownership,
    accounts.Ownership,
)
POLICY = Route("GET /v1/policy", "The teams and the currency, as they were set", None, policy.PolicyInfo)
APPLY_POLICY = Route(
    "PUT /v1/policy",
    "Replace the teams and the currency",
    policy.PolicyRequest,
    policy.Difference,
    keyed=True,
)
TEAMS = Route("GET /v1/teams", "List teams with their incomes", None, list[policy.TeamInfo])
ADD_TEAM = Route("POST /v1/teams", "Add a team", teams.Team, policy.Difference, keyed=True)
TEAM = Route("GET /v1/teams/{name}", "Show a team", None, policy.TeamInfo)
CHANGE_TEAM = Route(
    "PATCH /v1/teams/{name}", "Change, stop or start a team", policy.TeamChange, policy.Difference, keyed=True
)
REMOVE_TEAM = Route("DELETE /v1/teams/{name}", "Remove a team", None, policy.Difference, keyed=True)
STATEMENT = Route(
    "GET /v1/accounts/{name}/statement", "Where the credits went", accounts.StatementQuery, accounts.Statement
)
TRANSFER = Route(
    "POST /v1/transfers",
    "Give credits to an account",
    accounts.TransferRequest,
    accounts.TransferInfo,
    keyed=True,
)
TRANSFER_MANY = Route(
    "POST /v1/transfer-batches",
    "Make several transfers, all or none",
    accounts.BatchRequest,
    accounts.BatchInfo,
    keyed=True,
)
AUDIT = Route("GET /v1/audit", "Recompute every balance from the journal", None, accounts.AuditReport)
INVITE = Route(
    "POST /v1/invitations",
    "Invite a person or hosts (administrators)",
    invitations.InvitationRequest,
    invitations.NewInvitation,
    keyed=True,
)
INVITATIONS = Route(
    "GET /v1/invitations", "List recent invitations (administrators)", None, list[invitations.InvitationInfo]
)
WITHDRAW = Route(
    "DELETE /v1/invitations/{name}",
    "Withdraw an invitation by its id, or all for one name (administrators)",
    None,
    list[invitations.InvitationInfo],
)
REDEEM = Route(
    "POST /v1/redemptions",
    "Register a key; the bearer token is the invitation's secret",
    invitations.Redemption,
    invitations.Welcome,
)
REVOKE_ACCOUNT = Route(
    "DELETE /v1/accounts/{name}/key", "Revoke an account's key (administrators)", None, invitations.Revocation
)
REVOKE_HOST = Route(
    "DELETE /v1/hosts/{name}/key", "Revoke a host's key (administrators)", None, invitations.Revocation
)
DIRECTORY = Route(
    "GET /v1/directory", "Keys and standings (the broker)", settlement.DirectoryQuery, settlement.Directory
)
VOUCHER = Route("POST /v1/vouchers", "Hold funds at a host (the broker)", settlement.VoucherRequest, Signed)
ENDED_LOGS = Route(
    "POST /v1/jobs/{id}/ended-logs",
    "Read the first page of many attempts' logs at their host (the broker)",
    jobs.EndedLogsQuery,
    list[jobs.OutputPage],
)
RELINK = Route("POST /v1/relink", "Have a host link to the broker that now leads", hosts.Relink, hosts.Relink)
CLAIM = Route("POST /v1/claims", "Settle a signed claim for a receipt (hosts)", Signed, Signed)
