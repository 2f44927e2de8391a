import random
import string
import zipfile

import pytest
from harness import doctor, needs_namespaces, python_with
from hypothesis import given, settings
from hypothesis import strategies as st

from diagdist.model.report import Environment, Report, Reproducer, Result
from diagdist.report import markdown
from diagdist.report.redaction import Identity, redact

ME = Identity(("zelda",), ("hyrule7.corp.example",), ("/data/people/zelda",), ("opensesame99",))


def cleaned(text, identity=ME):
    return (
        redact(
            Report(
                schema=1,
                environment=Environment("", "", None),
                results=(Result(id="a.b", status="fail", summary="", log=text),),
            ),
            identity,
            with_output=True,
        )
        .results[0]
        .log
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/data/people/zelda/env, pytest-of-Zelda", "~/env, pytest-of-user-1"),
        (
            r"C:\Users\Ana Lima\x.py and /home/bob/y, by bob",
            r"C:\Users\user-1\x.py and /home/user-2/y, by user-2",
        ),
        ("HYRULE7 is hyrule7.corp.example", "host-1 is host-1"),
        ("  host      : gpu-a3.site\ngpu-a3:12:13 [0] NCCL", "  host      : host-1\nhost-1:12:13 [0] NCCL"),
        ("10.1.2.3 to [::ffff:10.1.2.4]:80, 10.1.2.3, fe80::1", "ip-1 to [::ffff:ip-2]:80, ip-1, ip-3"),
        ("https://me:p@ss@git.corp/x?token=abcd1234&y=1", "https://REDACTED@host-1/x?token=REDACTED&y=1"),
        (
            "HF_TOKEN=abc12345 --api-key abc12345 opensesame99",
            "HF_TOKEN=REDACTED --api-key REDACTED REDACTED",
        ),
        ("Bearer abc.def.ghi ghp_" + "a1" * 18 + " a.b@c.org", "Bearer REDACTED REDACTED REDACTED"),
        (
            "Using eth0:2001:db8:4::200e<0>, /scratch/ana/x, host=gpu17",
            "Using eth0:ip-1<0>, /scratch/user-1/x, host=host-1",
        ),
        (
            "DB_PASS=abcd password: 'a b, c' s3://u:p/w@x.corp",
            "DB_PASS=REDACTED password: 'REDACTED' s3://REDACTED@host-1",
        ),
        ("lightning.Error, see https://lightning.ai/docs", "lightning.Error, see https://host-1/docs"),
        ("\x1b[1mzelda\x1b[0m", "user-1"),
    ],
)
def test_what_is_hidden(text, expected):
    assert cleaned(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "/root/x on localhost at 127.0.1.1, 0.0.0.0 and [::1]:80",
        "zeldas c10d::add at 12:34:56, cudnn==9.1.0.70, max_tokens=4096",
        "f(master_addr=args.addr, pad_token_id=50256), libcudnn.so.9.1.0.70, pair.cc:1234, c10d.py:2169",
        "https://pytorch.org/docs/stable/elastic/errors.html",
    ],
)
def test_what_is_left_alone(text):
    assert cleaned(text) == text


def test_versions_ids_and_code_survive_unlucky_names():
    result = Result(
        id="launch.static", status="fail", summary="static", reproducer=Reproducer("# static\nstatic = 1")
    )
    report = redact(
        Report(
            schema=1, environment=Environment("", "", None, packages={"cudnn": "9.1.0.70"}), results=(result,)
        ),
        Identity(("static",)),
    )
    assert report.environment.packages == {"cudnn": "9.1.0.70"}
    assert (report.results[0].id, report.results[0].reproducer.source) == (
        "launch.static",
        "# user-1\nstatic = 1",
    )


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(
    st.text(max_size=30),
    st.text(max_size=30),
    st.sampled_from(" /:'\"=(\n-_"),
    st.ip_addresses(network="10.0.0.0/8"),
)
def test_no_context_lets_a_name_through_and_twice_is_once(before, after, separator, address):
    once = cleaned(
        separator.join([before + " ", "zelda", "hyrule7", f" {address} ", "opensesame99", " " + after])
    )
    assert not [secret for secret in ("zelda", "hyrule7", str(address), "opensesame99") if secret in once]
    assert cleaned(once) == once


@needs_namespaces
def test_nothing_planted_reaches_the_zip(tmp_path):
    home = tmp_path / "quillfeather"
    leak = "import os, socket; raise OSError(socket.gethostname(), os.environ['WANDB_API_KEY'], 'https://a:hunter22@10.9.8.7/')"
    python = python_with(home, {"torch/__init__.py": leak})
    variables = {
        "HOME": home,
        "USER": "quillfeather",
        "WANDB_API_KEY": "s3cr3tvalue1",
        "NCCL_AUTH_TOKEN": "s3cr3tvalue2",
    }
    run = doctor(
        "--python", python, "--out", tmp_path / "out", variables=variables, host="hostname marmalade-7"
    )
    with zipfile.ZipFile(tmp_path / "out/report.zip") as archive:
        assert {"report.json", "report.md", "logs/install.torch.log", "repro/install.torch.py"} <= set(
            archive.namelist()
        )
        everything = run.out + b"".join(map(archive.read, archive.namelist())).decode()
    assert "OSError" in everything
    assert not [
        word for word in ("quillfeather", "marmalade", "s3cr3t", "hunter22", "10.9.8.7") if word in everything
    ]


SECRET_CONTEXTS = [
    "train.py --wandb_key {} --lr 1",
    "train.py --hf-token={}",
    "Command '['train.py', '--password', '{}', '--lr', '1']' returned",
    'wandb.login(key="{}")',
    "login(token='{}', add_to_git_credential=True)",
    "  wandb_api_key ................................ {}",
    "db_password      : {}",
    "hub_token        = {}",
    "cfg.logger.apiKey: {}",
    '{{"client_secret": "{}", "lr": 1}}',
    "Server=db;Uid=me;Pwd={};Database=runs",
    "DefaultEndpointsProtocol=https;AccountKey={};EndpointSuffix=x",
    "postgresql://me:{}@localhost/runs",
    "curl -u me:{} localhost",
    "wandb login {}",
    "export AWS_SECRET_ACCESS_KEY={}",
    "export DB_PASSWORD=a&b#{}",
    "{{'db_password': '$x{}!'}}",
    "SSHPASS=a#{} sshpass -e rsync",
    "Cookie: lang=en; sid={}",
    "denied for hvs.CAESaaaaaaaa{}",
    "with url: /services/T04AB12CD/B05EF34GH/{}",
    "could not convert string to float: 'Ann {}'",
]
USER_CONTEXTS = [
    "/mnt/lustre/{}/code/train.py",
    "/global/homes/j/{}/.conda",
    "/pscratch/sd/j/{}/run",
    "/tmp/torchinductor_{}/ab/c.py",
    "(base) {}@localhost:~/code$ torchrun",
    "[{}@localhost code]$ torchrun",
]
HOST_CONTEXTS = [
    "NCCL WARN Net : Connection closed by remote peer {}<59227>",
    "socketStartConnect: Connect to {}<4000> failed",
    "HTTPSConnectionPool(host='{}.corp.example', port=443): Max retries exceeded",
    "Failed to resolve '{}' ([Errno -2] Name or service not known)",
    "me@{}:~$ nvidia-smi",
]
EVIDENCE = [
    'File "/home/ray/anaconda3/lib/python3.11/site-packages/ray/train/trainer.py", line 4, in fit',
    "ray.exceptions.RayTaskError(KeyError): ray::Worker.run()",
    "[rank1]:2026-01-02 03:04:05 [rank12]: ValueError",
    "nvidia-curand-cu12        10.3.5.147",
    "nvidia_cublas_cu12-12.4.5.8.dist-info, opencv-python>=4.10.0.84, cuDNN version: 9.1.0.70",
    "token_count=131072, max_new_tokens: 4096, eos_token='<|end|>', tokenizer: gpt2-large",
    "--text_key content --tokenizer-type GPT2BPETokenizer --secret_file /etc/x",
    "sorted(items, key=len); KeyError: 'label'; for key: store_based_barrier_key:1",
    "Missing key in checkpoint state_dict: model.layers.0.weight",
    "undefined symbol: _ZN3c104cuda9SetDeviceEi in Qwen2VLForConditionalGeneration",
    "commit 2236df1770800ffea5697b11b0bb0d910b2e59e1, GPU-509665ad-b600-ac93-3616-d754b23d636d",
    "ncclDevKernel_AllReduce_Sum_bf16_RING_LL; Access token: expired; torch 2.5.0a0+git2236df1770800ffea5697",
    "CUBLAS_STATUS_EXECUTION_FAILED, meta-llama/Llama-3-70B-Instruct, NVIDIA-H100-80GB-HBM3",
]
LETTERS = string.ascii_letters + string.digits


@pytest.mark.parametrize("seed", range(40))
def test_planted_secrets_go_and_the_evidence_stays(seed):
    dice = random.Random(seed)

    def word(alphabet, shortest, longest):
        return "".join(dice.choices(alphabet, k=dice.randint(shortest, longest)))

    planted = [
        (context, word(string.ascii_letters, 3, 3) + word(LETTERS, 6, 30)) for context in SECRET_CONTEXTS
    ]
    planted += [(context, word(string.ascii_lowercase, 6, 9)) for context in USER_CONTEXTS]
    planted += [
        (context, f"{word(string.ascii_lowercase, 4, 7)}-{dice.randint(1, 99)}") for context in HOST_CONTEXTS
    ]
    planted += [
        ("it printed {} at last", word(alphabet, 40, 48)) for alphabet in (LETTERS, "0123456789abcdef")
    ]
    lines = [context.format(value) for context, value in planted] + EVIDENCE
    dice.shuffle(lines)
    text = cleaned("\n".join(lines))
    assert [(context, value) for context, value in planted if value in text] == []
    assert [line for line in EVIDENCE if line not in text] == []


def test_a_user_with_a_packages_name_is_hidden_only_in_paths():
    text = 'File "/home/timm/env/site-packages/timm/models.py", timm.create_model'
    assert cleaned(text) == text.replace("home/timm", "home/user-1")


def test_a_user_with_a_functions_name_is_hidden_only_in_paths():
    text = 'File "/home/max/a.py": torch.max(x) is over max_norm in /data/max/b'
    assert cleaned(text) == text.replace("/max/", "/user-1/")


def test_the_report_says_how_much_was_hidden():
    result = Result(id="a.b", status="fail", summary="zelda, zelda, --password abc123, 10.1.2.3")
    report = redact(Report(schema=1, environment=Environment("", "", None), results=(result,)), ME)
    assert "hid 3 names and secrets" in markdown.render(report)
