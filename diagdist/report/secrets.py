"""Find what is private in a text: the forms of names and addresses, and secrets by their form, name or place."""

import itertools
import re
from collections.abc import Iterator

SECRET_NAME = re.compile(
    "TOKEN(?!IZE|S|_ID|_LEN|_COUNT)|SECRET|PASSW|PASSPHRASE|(_|SSH|PG)PASS$|_PWD$|_PW$|_PIN$|_PAT$|KEY(?!BOARD|MAP|RING)"
    "|CREDENTIAL|AUTH(?!OR_|ORITY|_SOCK)|WEBHOOK|COOKIE|_DSN$|CONNECTION_STRING|_SALT$"
)
# These identify nobody, or are words that the report itself needs.
GENERIC = re.compile(
    r"(user|host|ip)-\d+|root|admin(istrator)?|users?|runner(admin)?|ubuntu|debian|default|public|shared|guest|nobody"
    r"|localhost(\.localdomain)?|ip6-\w+|linux|windows|python|(py)?torch|gloo|nccl|cuda|rank|store|master|worker|host"
    r"|node|main|test|home|data|work|job|app|dev|gpu|cpu|the|child|launcher|diagdist|unknown|none|redacted|.|[\d.:]+"
    r"|(rank|default|trainer|cuda|step|epoch|layer|eth|ib|mlx5_)\d+|ray|jovyan|vllm|spark|airflow|mambauser|vscode"
    r"|(ec2|sagemaker|azure|app|model|conda)-?(user|server)|(data)?sets?|models?|checkpoints?|ckpts?|logs?|outputs?|cache"
    r"|tmp|temp|scratch|projects?|share|software|apps|envs?|conda|(ana|mini)conda\d|code|src|lib|bin|opt|train(ing)?"
    r"|workspace|experiments?|results?|runs?|homes|people|group|portfolios|fsw|fs\d+|datasets|huggingface"
    r"|([\w-]+\.)*(github\.com|pytorch\.org|python\.org|nvidia\.com|pypi\.org|huggingface\.co|docker\.internal)",
    re.IGNORECASE,
)
_HOST = r"([A-Za-z0-9][\w-]{0,62}(?:\.[\w-]{1,63}){0,8})"
_NAME = r"([A-Za-z][\w.@-]{1,63})"
_CLUSTER_ROOT = (
    r"(?:scratch|lustre|gpfs|petrelfs|weka|beegfs|cephfs|nfs|fsx|ocean|vast|nobackup|userhome|afs)\w{0,12}"
)
USERS = (
    # Large sites put a folder with the name's first letter between.
    re.compile(r"/(?:home\d{0,2}|[Uu]sers?|homes|people|staff|students?)/(?:\w/)?([\w.@-]{1,64})"),
    re.compile(
        rf"(?<![\w/.])/(?:u|data\d?|raid|work\d?(?:/\d+)?)/{_NAME}/(?=\.|(?:ana|mini)conda|envs?/|v?env)"
    ),
    re.compile(rf"(?<![\w/.])/u/{_NAME}/"),
    re.compile(rf"/p?{_CLUSTER_ROOT}/(?:{_CLUSTER_ROOT}/|sd/)?(?:\w/)?{_NAME}(?![\w.@-])"),
    re.compile(r"""(?i)[a-z]:[\\/]+(?:Users|home)[\\/]+([^\\/"'\n:*?<>|]{1,64}(?=[\\/])|[\w.-]{1,64})"""),
    re.compile(r"(?:torchinductor_|pytest-of-)([\w.-]{1,64})"),
    re.compile(
        r"(?m)(?:^|[ \[)])([a-z][\w.-]{1,32})@[\w.-]{1,64}(?::[~/]| [^\s\]]{1,80}\]| ~)"
    ),  # a shell's prompt
    re.compile(r"\barn:aws:\w+::\d+:[\w-]+/([\w.@/-]{2,100})"),
    re.compile(r"[Ll]ogged in as:? ([\w.@-]{2,64})"),
    re.compile(r"""\b(?:for user|[Uu]ser(?:name)?[=:]) ?['"]([\w.-]{2,64})['"]"""),
    re.compile(r"\b(?:USER|LOGNAME|UserId|SLURM_JOB_USER)=([a-z][\w.-]{1,32})"),
)
# Machines of the job. Their short names count too.
NODES = tuple(
    re.compile(pattern.replace("HOST", _HOST))
    for pattern in (
        r"\bhost {2,}: HOST",  # torchrun's summary
        r"(?:addresses of|connect to) \( ?HOST, \d",
        r"\[HOST\]:\d",
        r"(?<![\w.-])HOST:\d+:\d+ (?:\[\d+\] |NCCL )",
        r"\b(?:to|from|peer|with|by) (?:remote peer )?HOST(?:%\w+)?<\d{1,5}>",  # NCCL's sockets
        r"(?:Connection(?:Pool)?\(host=|Failed to resolve |[Hh]ostname )'HOST'",  # urllib3 and ssl
        r"Connection to HOST timed out|Cannot connect to host HOST:|Could not resolve host(?:name)?:? HOST",
        r"\bRank +\d+ (?:Group +\d+ )?Pid +\d+ on +HOST device",
        r"(?m)(?:^|[ \[)])[a-z][\w.-]{1,32}@HOST(?::[~/]| [^\s\]]{1,80}\]| ~)",
        r"slurmstepd-HOST: |Node failure on HOST|\bRank \d+, node HOST,|\[prterun-HOST-\d+@",
        r"(?:machine's name|ADDR is|ENDPOINT is|-addr is|[Tt]he node) ' ?HOST",
        r"\btcp://HOST|server (?:at|on) ['\"]HOST|host name ['\"]HOST|[Cc]onnecting to HOST:\d",
        r"(?<![\w./\\-])((?:[a-z][a-z\d-]*\.)+(?:internal|intra|corp|lan|local|svc))(?![\w.(-])",
        r"(?:--(?:master.addr|rdzv.endpoint|local.addr)[= ]|_(?:ADDR|ENDPOINT)=|(?:master_addr|rdzv_endpoint) +: )HOST",
        r"\b(?:host(?:name)?|master_addr)=(?=[\w-]*\d)HOST(?![\w.(])",
        r"(?<![\w./\\-])(?=[a-z][a-z-]*\d)(?!\S*\.(?:py|cc|cpp|cu|h|hpp):)HOST:\d{4,5}\b(?!:[\da-f:])",
        r"srun: error: HOST: task",
        r" on node HOST exited",
        r"\*\*\* (?:JOB|STEP) \S+ ON HOST",
        r"localhost is [\w.:]+, HOST is ",
    )
)
# Any other server is hidden only inside its URL: lightning.ai must not take `lightning` with it.
URL_HOST = re.compile(rf"(?<=://)(REDACTED@)?{_HOST}")
ADDRESS = re.compile(
    r"(?<!\d)(?<!\d\.)\d{1,3}(?:\.\d{1,3}){3}(?!\d|\.\d)"
    r"|(?<!\w)(?<!::)[23fF][0-9a-fA-F]{3}(?::[0-9a-fA-F]{0,4}){2,7}(?![\w:.]\w)"
)
# Four numbers can also be a library's version.
BEFORE_A_VERSION = re.compile(
    r"(?i)(?:(?:version|cudnn|cublas|cufft|curand|cusolver|cusparse|cutensor|nvidia|opencv|tensorrt|firmware|cu1\d)"
    r"[\w-]{0,30}[\s:='\"(/-]{1,60}|[=><~]=|\.so\.|\bv)$"
)
AFTER_A_VERSION = re.compile(r"\.dist-info|\.egg|\.tar|\.post|\+\w|-(?:py|cp)\d")
Span = tuple[int, int]

_BY_FORM = tuple(
    re.compile(pattern)
    for pattern in (
        r"(?<=://)(?P<secret>[^\s/]{1,300}|[^\s/:]{1,100}:(?!\d+/)\S{1,200})(?=@)",
        r"(?i)\b(?:bearer|authorization['\"]?: ['\"]?(?:basic|token)) (?P<secret>[\w.~+/=-]{8,})",
        r"(?<![A-Za-z0-9])(?P<secret>(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|pypi-|AIza|nvapi-|wandb_v1_)[\w-]{16,}"
        r"|hf_[A-Za-z0-9]{16,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,2000}\.[\w-]{8,}\.[\w-]*)",
        r"(?P<secret>-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----[^-]*)",
        r"(?<![\w.+/:@-])(?!REDACTED@)(?P<secret>[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){0,5}\.[A-Za-z]{2,20})\b",
        r"""(?:(?<![\w-])-u|--user)(?:[ =]|['"], ['"])?['"]?(?P<secret>[^\s:'"=]{1,100}:[^\s'"]{1,200})""",  # curl
        r"""(?:sshpass|docker login|mysql|redis-cli)\b[^\n]{0,200}? -[pa] ?['"]?(?P<secret>[^\s'"]{3,200})""",
        r"""wandb login (?:--\w+ )*['"]?(?P<secret>[^\s'"-][^\s'"]{5,200})""",
        r"""\blogin\(['"](?P<secret>[^\s'"]{6,200})""",
        r"""\bauth=\(['"][^'"\n]{1,100}['"], ?['"](?P<secret>[^'"\n]{1,200})""",
        r"(?:/services/(?=T\w+/B)|/webhooks?/|\.org/bot)(?P<secret>[\w/:-]{8,})",
        r"(?i)\bcookie['\"]?: ['\"]?(?P<secret>[^\s=]+=[^\n'\"]+)",
        r"(?<![\w.])(?P<secret>(?:ya29|hv[sb]|SG|dp\.\w\w)\.[\w.-]{16,}|[rs]k_(?:live|test)_\w{10,})",
        # Data that an error quotes: a value that could not be parsed, an id, a person's name.
        r"(?:string to float:|with base \d+:|time data|parse string|isoformat string:) b?['\"](?P<secret>[^'\"\n]{6,500})",
        r"(?<![\w.=/-])(?P<secret>[A-Z]{2,8}[-_]?\d{6,}[A-Z\d-]*)(?![\w.])",
        r"\barn:aws:[\w-]+:[\w-]*:(?P<secret>\d{12})",
        r"['\"](?P<secret>[A-Z][^\W\dA-Z_]+(?:[ -](?:[a-z]{2,3} )?[A-Z][^\W\dA-Z_]+){1,3})['\"]",
        # A telephone's number, an American's for social security, and a card's.
        r"(?<![\w.+-])(?P<secret>\+\d{1,3}[ -]\(?\d[\d ()-]{6,16}\d|\(\d{3}\) ?\d{3}-\d{4}|\d{3}-\d{2,3}-\d{4}"
        r"|\d{4}(?P<gap>[ -])\d{4}(?P=gap)\d{4}(?P=gap)\d{4})(?![\w-])",
    )
)
_WORDS = "token|secret|passw|passphrase|pass|pwd|key|credential|auth|signature|sig|cookie|sessionid"
_VALUE = (
    r"""(?:'(?P<single>(?:\\.|[^'\\\n]){1,500})'|"(?P<double>(?:\\.|[^"\\\n]){1,500})"|"""
    r"""['"]?(?P<bare>[^\s'"<(\[{]\S{0,500}))"""
)
# A bare value may hold any punctuation, so it ends only where the next setting begins or its brackets close.
_END_OF_BARE = re.compile(r"""[&;,](?=[A-Za-z_][\w ]*=)|[.,;)}\]'"]+$""")
# The value is only looked at, since it may hold the next name.
_NAMED = re.compile(
    rf"(?i)(?<![\w.-])(?P<name>[\w.-]{{0,60}}?(?:{_WORDS})[\w-]{{0,30}})"
    rf"""(?=(?P<between>\\?['"]?[ \t]{{0,80}}(?:=>?|:|\.{{3,100}})[ \t]{{0,80}}\\?|['"], ?|[ \t]{{1,80}}){_VALUE})"""
)
_ALWAYS = {
    "secret",
    "password",
    "passwd",
    "passphrase",
    "credential",
    "credentials",
    "apikey",
    "apitoken",
    "sshpass",
    "sessionid",
}
_AS_LAST_WORD = {"token", "key", "pass", "pwd", "auth", "signature", "sig", "cookie"}
_ABOUT_ONE = {"file", "path", "dir", "name", "len", "length", "count", "type", "env", "stdin", "url"}
# A tokenizer's tokens, a dataset's keys and a model's passes are no secrets.
_INNOCENT = re.compile(
    r"pad|eos|bos|unk|sep|cls|mask|eod|eot|special|image|video|audio|start|end|stop|max|min|num|per|first|last|next"
    r"|text|input|label|output|prompt|metric|sort|cache|json|primary|group|answer|response|data|column|store|missing"
    r"|unexpected|dispatch|query|state|target|source|split|forward|backward|id|unknown|invalid|barrier|content|public"
    r"|reward|monitor|loss|index|dict|multi|function|method|new|past|message|messages|question"
)
_NO_VALUE = re.compile(
    r"(?i)none|null|true|false|\*+|redacted|\$\{.*|\$\(.*|\$[a-z_]+|<.*|--.*|=.*|\.+|lambda|str|os\..*|(args|self)\..*"
)
_RANDOM = re.compile(r"(?<![\w+/.-])[A-Za-z0-9+/_-]{20,400}={0,2}(?![\w+/-]|\.\w)")
_PART_OF_TOKEN = re.compile(r"(?<=[./:])[\w+-]{20,400}|(?<![\w+-])[\w+-]{20,400}(?=[./])", re.ASCII)
_IDENTIFIER_BEFORE = re.compile(
    r"(?i)(torch|commit|sha\d*|rev(ision)?|hash|git\w*|digest|checksum|md5|version|uuid|guid|id|symbol|container)\W{1,8}$"
)


def find(text: str) -> Iterator[Span]:
    """Their places, in no order. They may overlap."""
    for pattern in _BY_FORM:
        yield from (found.span("secret") for found in pattern.finditer(text))
    for found in _NAMED.finditer(text):
        form = next(name for name in ("single", "double", "bare") if found[name])
        value = _END_OF_BARE.split(found[form])[0] if form == "bare" else found[form]
        if value and _is_named_secret(found["name"], found["between"], value, is_quoted=form != "bare"):
            start, end = found.span(form)
            yield start, start + len(value) if form == "bare" else end
    for found in _RANDOM.finditer(text):
        if _looks_random(found[0]) and not _IDENTIFIER_BEFORE.search(
            text[max(found.start() - 24, 0) : found.start()]
        ):
            yield found.span()
    for found in _PART_OF_TOKEN.finditer(text):
        if re.search("[a-z]", found[0]) and re.search("[A-Z]", found[0]) and _looks_random(found[0]):
            yield found.span()


def _is_named_secret(name: str, between: str, value: str, is_quoted: bool) -> bool:
    is_flag = name.startswith("-")
    # Only a flag takes its value after a space or a comma, unless it is in a padded table.
    if not re.search(r"[=:.]", between) and not (is_flag or len(between) > 3):
        return False
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    if not words or _NO_VALUE.fullmatch(value) or words[-1] in _ABOUT_ONE:
        return False
    if _ALWAYS & set(words) or words[-1].endswith(("password", "secret")):
        return True
    if words[-1] not in _AS_LAST_WORD or len(value) < 4 or re.fullmatch(r"[\d.e-]{1,9}", value):
        return False
    if len(words) > 1:
        return not _INNOCENT.fullmatch(words[-2])
    if words[0] != "key":
        if (
            between == ": " and re.fullmatch("[a-z]{4,12}", value) and not is_quoted
        ):  # as in `Access token: expired`
            return False
        return not (name == "PWD" and value.startswith("/"))
    # By itself, a key is as often a parameter's name, or one of the store's keys.
    is_word = re.fullmatch(r"[a-z_]+|.*[./:].*", value) and not (
        is_quoted and between.strip() == "=" and "." not in value
    )
    return is_flag or not is_word


def _looks_random(word: str) -> bool:
    """Words and names keep to one kind of character for long stretches, and random text does not."""
    if re.fullmatch(r"[0-9a-f]{32,}|[0-9A-F]{32,}", word):
        return len(set(word)) > 8
    if word.startswith(("/", "_Z", "GPU-", "MIG-")) or len(re.findall("[/_-]", word)) > len(word) / 8:
        return False
    pieces = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", word)
    if word.count("_") > 1 and sum(map(len, pieces)) >= 3.2 * len(pieces):  # as in a kernel's name
        return False
    kinds = ["digit" if c.isdigit() else "upper" if c.isupper() else "lower" for c in word if c.isalnum()]
    changes = sum(one != other for one, other in itertools.pairwise(kinds))
    in_words = sum(map(len, re.findall(r"[A-Z]?[a-z]{4,}", word)))
    has_few_words = in_words < (0.6 if "digit" in kinds else 0.4) * len(word)
    return has_few_words and changes >= 0.25 * len(kinds)
