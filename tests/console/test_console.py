"""The console as an operator uses it."""

import http.server
import json
import os
import re
import signal
import threading
import urllib.error
import urllib.parse
import urllib.request

import pytest
from playwright.sync_api import expect

MARKUP = '<img src=x onerror="document.title=1">'
CHAT = "**/v1/chat/completions"
LAPTOP, PHONE = {"width": 1280, "height": 640}, {"width": 375, "height": 600}


def steer_chat(page, **fields):
    """Adds fields to the page's own requests, since a model with random weights needs telling what to say."""
    page.route(CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | fields))


def favouring(characters):
    return {str(ord(character)): 100 for character in characters}


def say(page, message):
    """Returns the reply's element."""
    expect(page.get_by_label("Model", exact=True)).to_have_value("synthetic:tiny")
    page.get_by_label("Message").fill(message)
    page.keyboard.press("Enter")
    return page.get_by_label("The model").last


def test_kills_appear_without_a_token(server, page):
    page.goto(server.url)
    processes, recoveries = page.locator("#processes"), page.locator("#recoveries tr")
    expect(page.locator("#models")).to_contain_text(re.compile(r"synthetic:tiny.*ready.*0% of"))
    expect(processes.get_by_text(str(server.pid("executor")), exact=True)).to_be_visible()
    expect(page.get_by_label("Admin token")).to_be_visible()
    expect(page.get_by_label("Message")).to_be_hidden()

    for count, role in enumerate(["executor", "gateway"], start=1):
        victim = server.kill(role)
        expect(recoveries.first).to_contain_text(re.compile(rf"\d\d:\d\d:\d\d{role}.*SIGKILL"))
        expect(recoveries).to_have_count(count)
        expect(processes.get_by_text(str(victim), exact=True)).to_have_count(0)
        expect(page.locator("#token-gap .recovery title")).to_have_count(count)

    page.reload()
    expect(recoveries).to_have_text([re.compile("^earliergateway"), re.compile("^earlierexecutor")])


def test_without_a_keeper_the_page_follows_the_executors_that_are_left(server, page):
    page.goto(server.url)
    badge, roles = page.get_by_role("status"), page.locator("#processes td:first-child")
    expect(roles).to_have_text(["keeper", "gateway", "executor", "standby", "standby"])
    _, gateway, executor, standby, spare_gateway = (one["pid"] for one in server.admin("GET", "status")["processes"])

    with server.unwatched_keeper():
        server.kill("keeper")
        expect(badge).to_have_text("No keeper")
        expect(page.get_by_role("alert")).to_contain_text("No process is replaced")
        for pid in [executor, gateway]:
            os.kill(pid, signal.SIGKILL)
        expect(page.locator("#processes tr")).to_contain_text([f"executor{standby}", f"gateway{spare_gateway}"])
        expect(roles).to_have_count(2)
        expect(page.locator("#models .state")).to_have_text("ready")

        for sent, verdict in [(signal.SIGSTOP, "No model serves"), (signal.SIGCONT, "No keeper")]:
            os.kill(standby, sent)
            expect(badge).to_have_text(verdict)
        os.kill(standby, signal.SIGKILL)
        expect(roles).to_have_text(["gateway"])
        expect(badge).to_have_text("No model serves")
        expect(page.locator("#models .state")).to_contain_text("no executor runs")
        assert 'standfast_model_ready{model="synthetic:tiny"} 0' in page.request.get(f"{server.url}metrics").text()

    expect(badge).to_have_text("Serving")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_stalled_keeper_is_shown(server, page):
    page.goto(server.url)
    expect(page.get_by_role("status")).to_have_text("Serving")
    with server.unwatched_keeper():
        os.kill(server.pid("keeper"), signal.SIGSTOP)
        expect(page.get_by_role("status")).to_have_text("Keeper stalled")
    expect(page.get_by_role("status")).to_have_text("Serving")


def test_the_time_without_a_keeper_is_no_pause(server, page):
    server.kill("keeper")
    page.goto(server.url)
    cause = re.compile(r"no keeper for [\d.]+ m?s$")
    expect(page.locator("#recoveries td")).to_have_text(["earlier", "keeper", "\N{EN DASH}", cause])


def test_a_fault_of_the_servers_files_is_shown_with_its_cause(server, page):
    status = server.admin("GET", "status") | {"config_error": MARKUP}
    page.route("**/admin/status", lambda route: route.fulfill(json=status))
    page.goto(server.url)
    expect(page.get_by_role("status")).to_have_text("Degraded")
    expect(page.get_by_role("alert")).to_contain_text(MARKUP)
    status["refusal"] = "/state is read-only"
    expect(page.get_by_role("status")).to_have_text("Refusing requests")
    expect(page.get_by_role("alert")).to_have_text("/state is read-only")


def test_crashes_and_their_causes_are_shown_until_they_end(server, page):
    status = server.admin("GET", "status")
    status["models"][0] |= {"ready": False, "error": MARKUP}
    post = {"role": "executor", "model": "synthetic:tiny", "tenant": None}
    status["backoffs"] = [post | {"cause": MARKUP, "crashes": 4, "delay_ms": 1600}]
    page.route("**/admin/status", lambda route: route.fulfill(json=status))
    page.goto(server.url)
    expect(page.get_by_role("status")).to_have_text("No model serves")
    cells = page.locator("#backoffs").get_by_role("cell")
    expect(cells).to_have_text(["executor", "synthetic:tiny", MARKUP, "4", "1.6 s"])
    expect(page.locator("#models .state")).to_have_text(MARKUP)

    page.unroute("**/admin/status")
    expect(page.locator("#backoffs")).to_be_hidden()


def test_the_token_leaves_the_address_and_stays_with_the_tab(server, page):
    message, token_field = page.get_by_label("Message"), page.get_by_label("Admin token")
    page.goto(server.link())
    expect(message).to_be_visible()
    assert page.url == server.url
    page.reload()
    expect(message).to_be_visible()
    assert page.evaluate("[localStorage.length, document.cookie]") == [0, ""]

    page.get_by_role("button", name="Forget token").click()
    assert page.evaluate("sessionStorage.length") == 0
    for wrong in ["wrong", "неверный"]:
        expect(token_field).to_be_focused()
        page.keyboard.insert_text(wrong)
        page.keyboard.press("Enter")
        expect(page.get_by_text("not this server's admin token")).to_be_visible()
        expect(message).to_be_hidden()

    page.keyboard.insert_text(server.token)
    page.keyboard.press("Enter")
    expect(page.locator("#tenants")).to_contain_text("none yet")


@pytest.mark.parametrize("screen", [LAPTOP, PHONE])
def test_a_link_with_a_wrong_token_says_so_on_the_first_screen(server, page, screen):
    page.set_viewport_size(screen)
    page.goto(f"{server.url}#token=wrong")
    expect(page.get_by_role("status")).to_have_text("Serving")
    expect(page.get_by_text("not this server's admin token")).to_be_in_viewport(ratio=1)
    expect(page.get_by_label("Admin token")).to_be_in_viewport(ratio=1)


def test_tenants_sort_as_in_a_dictionary(server, page):
    names = ["acme", "Beta", "éclair", "team 9", "Team 10", "Zeta"]
    for name in reversed(names):
        server.add_tenant(name)
    page.goto(server.link())
    page.get_by_label("Order of tenants").select_option("name")
    expect(page.locator("#tenants bdi")).to_have_text(names)


def test_tenants_show_their_use_and_their_names_stay_text(server, page):
    server.spend(server.add_tenant(MARKUP, dedicated=True, tokens_per_month=200, max_concurrent=3), 50)
    server.spend(server.add_tenant("__proto__", tokens_per_month=1000), 70)
    server.add_tenant("constructor")
    server.add_tenant("\N{RIGHT-TO-LEFT OVERRIDE}nimda")
    page.set_viewport_size({"width": 400, "height": 800})
    page.goto(server.link())

    rows = page.locator("#tenants tr")
    expect(rows.locator("bdi")).to_have_text(["__proto__", MARKUP, "constructor", r"\u{202e}nimda"])
    expect(rows.nth(1).locator("td")).to_have_text([f"{MARKUP}dedicated", "3 at once", "1", "50", "50", "25% of 200"])
    expect(rows.nth(2).locator("td")).to_have_text(["constructor", "none", "0", "0", "0", "none"])
    page.get_by_label("Order of tenants").select_option("budget")
    expect(rows.first).to_contain_text(MARKUP)

    for table in ["#models", "#processes"]:
        expect(page.locator(table)).to_contain_text(f"synthetic:tiny for {MARKUP}")
    expect(page.locator("main img")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_one_of_ten_thousand_tenants_can_be_found(server, page):
    server.spend(server.add_tenant("tenant 9876"), 10)
    terms = server.admin("GET", "tenants")["tenants"][0]
    # Storing each would take a write to the disk.
    tenants = [terms | {"name": f"tenant {number}"} for number in range(10_000)]
    page.route("**/admin/tenants", lambda route: route.fulfill(json={"tenants": tenants}))
    page.goto(server.link())

    names = page.locator("#tenants bdi")
    expect(page.get_by_text("20 of 10,000 tenants")).to_be_visible()
    expect(names).to_have_count(20)
    expect(names.first).to_have_text("tenant 9876")
    page.get_by_label("Filter tenants").fill("NT 5432")
    expect(names).to_have_text(["tenant 5432"])


def test_a_chat_stays_text_and_is_billed_and_plotted(server, page):
    steer_chat(page, logit_bias=favouring("<b>"), max_tokens=300, seed=1)
    page.goto(server.link())
    reply = say(page, MARKUP)
    expect(reply).to_contain_text("300 tokens")
    expect(reply).to_contain_text("<b>")
    expect(page.get_by_label("You")).to_have_text(MARKUP)
    expect(page.locator("#tenants")).to_contain_text("(console)")
    for plot in ["#first-token", "#token-gap"]:
        expect(page.locator(f"{plot} .curve.tail")).to_have_attribute("d", re.compile(r"^M[\d.]+ [\d.]+h0"))

    first_reply = reply.locator(".text").text_content()
    events = [{"choices": [{"delta": {"content": MARKUP}}]}, {"error": {"message": MARKUP}}]
    page.route(CHAT, lambda route: route.fulfill(body="".join(f"data: {json.dumps(event)}\n\n" for event in events)))
    with page.expect_request(CHAT) as sent:
        say(page, "Again")
    assert [message["content"] for message in sent.value.post_data_json["messages"]] == [MARKUP, first_reply, "Again"]
    expect(reply.locator("p")).to_have_text([MARKUP, MARKUP])
    expect(page.locator("#transcript :is(b, img)")).to_have_count(0)

    page.get_by_role("button", name="Clear").click()
    expect(page.locator("#transcript")).to_be_empty()
    with page.expect_request(CHAT) as sent:
        say(page, "Afresh")
    assert sent.value.post_data_json["messages"] == [{"role": "user", "content": "Afresh"}]


def test_a_reply_outlives_its_gateway_and_can_be_stopped(server, page):
    sampling = {"logit_bias": favouring("abcde "), "seed": 7}
    steer_chat(page, **sampling)
    page.goto(server.link())
    reply = say(page, "Go on")
    text = reply.locator(".text")
    expect(text).not_to_be_empty()

    server.kill("gateway")
    expect(page.locator("#recoveries")).to_contain_text("gateway")
    expect(text).not_to_have_text(text.text_content())
    expect(reply).to_have_attribute("aria-busy", "true")
    page.keyboard.press("Escape")
    expect(reply).to_contain_text("Stopped")
    expect(page.locator("#models td").nth(3)).to_have_text("0")

    shown = text.text_content()
    body = sampling | {"messages": [{"role": "user", "content": "Go on"}], "max_tokens": len(shown)}
    undisturbed = server.admin("POST", "/v1/chat/completions", body)
    assert shown == undisturbed["choices"][0]["message"]["content"]


@pytest.mark.parametrize("screen", [LAPTOP, PHONE])
def test_a_long_reply_and_the_stop_button_stay_in_sight(server, page, screen):
    steer_chat(page, logit_bias=favouring("ab\n"), seed=1)
    page.set_viewport_size(screen)
    page.goto(server.link())
    reply, stop = say(page, "Go on"), page.get_by_role("button", name="Stop")
    expect(reply.locator(".text")).to_have_text(re.compile(r"[ab\s]{300}"))
    # The tables above the chat grow too.
    for count in range(1, 4):
        expect(page.locator("#processes tr")).to_have_count(5)
        server.kill("executor")
        expect(page.locator("#recoveries tr:has-text('SIGKILL')")).to_have_count(count)
    expect(stop).to_be_in_viewport(ratio=1)
    page.keyboard.press("Escape")
    expect(reply.locator(".note")).to_be_in_viewport(ratio=1)
    expect(stop).to_be_in_viewport(ratio=1)


def test_a_question_that_is_stopped_before_its_reply_stays_in_the_conversation(server, page):
    page.route(CHAT, lambda route: None)
    page.goto(server.link())
    reply = say(page, "First")
    page.get_by_role("button", name="Stop").click()
    expect(reply).to_have_text("Stopped")
    with page.expect_request(CHAT) as sent:
        say(page, "Second")
    assert sent.value.post_data_json["messages"] == [{"role": "user", "content": "First\n\nSecond"}]
    expect(page.get_by_label("You")).to_have_text(["First", "Second"])


def test_a_question_that_fails_can_be_sent_again(server, page):
    page.route(CHAT, lambda route: route.abort())
    page.goto(server.link())
    reply = say(page, "A long question")
    expect(reply.locator(".problem")).to_have_text("No answer from the server.")
    expect(page.get_by_label("Message")).to_have_value("A long question")

    steer_chat(page, max_tokens=3, ignore_eos=True)
    with page.expect_request(CHAT) as sent:
        page.keyboard.press("Enter")
    assert sent.value.post_data_json["messages"] == [{"role": "user", "content": "A long question"}]
    expect(page.locator("#transcript article")).to_contain_text(["A long question", "3 tokens"])
    expect(page.locator("#transcript article")).to_have_count(2)


def test_a_models_reasoning_is_shown_but_not_sent_back(server, page):
    events = [json.dumps({"choices": [{"delta": delta}]}) for delta in [{"reasoning": MARKUP}, {"content": "Four"}]]
    page.route(CHAT, lambda route: route.fulfill(body="".join(f"data: {data}\n\n" for data in [*events, "[DONE]"])))
    page.goto(server.link())
    expect(say(page, "Two and two?").locator("p")).to_contain_text([MARKUP, "Four", "the first after"])
    with page.expect_request(CHAT) as sent:
        say(page, "Sure?")
    assert sent.value.post_data_json["messages"][1] == {"role": "assistant", "content": "Four"}


def test_counters_that_restart_make_no_dip_or_spike(server, page):
    def metrics(tokens, quick, slow):
        tenant = json.dumps('a",le="9')
        buckets = {"0.01": quick, "0.1": quick, "1": quick + slow, "+Inf": quick + slow}
        lines = [f"standfast_completion_tokens_total{{tenant={tenant}}} {tokens}"]
        name = "standfast_time_to_first_token_seconds_bucket"
        return "\n".join(lines + [f'{name}{{tenant={tenant},le="{bound}"}} {n}' for bound, n in buckets.items()])

    page.goto(server.url)
    points = page.evaluate(
        """async texts => {
            const { History } = await import("/console/history.js");
            const { parseMetrics } = await import("/console/metrics.js");
            const history = new History();
            texts.forEach((text, second) => history.record(second * 1000, parseMetrics(text).counts));
            return history.points;
        }""",
        [metrics(5000, 0, 900), metrics(5100, 50, 900), metrics(100, 40, 10), metrics(200, 40, 10)],
    )
    assert [point["tokensPerSecond"] for point in points] == [100, 100, 100]
    assert points[0]["firstToken"] == pytest.approx({"p50": 0.005, "p99": 0.0099})
    assert points[2]["firstToken"] == pytest.approx({"p50": 0.01 * 50 / 90, "p99": 0.91})
    assert points[2]["gap"] == {"p50": None, "p99": None}


def test_an_outage_is_shown_and_passes_by_itself(server, page):
    page.goto(server.link())
    expect(page.get_by_role("status")).to_have_text("Serving")
    server.stop()
    expect(page.get_by_role("status")).to_have_text("Unreachable")
    expect(say(page, "Anyone?")).to_contain_text("No answer from the server")
    expect(page.locator("#tenants-problem")).to_have_text("The tenants could not be read: the server does not answer")

    server.start(urllib.parse.urlsplit(server.url).netloc)
    expect(page.get_by_role("status")).to_have_text("Serving")
    expect(page.locator("#processes tr").first).to_contain_text(f"keeper{server.pid('keeper')}")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_the_browser_is_told_to_refuse_markup_and_frames(server, context):
    page = context.new_page()
    headers = page.goto(server.url).headers
    assert {"default-src 'none'", "frame-ancestors 'none'"} <= set(headers["content-security-policy"].split("; "))
    assert (headers["x-content-type-options"], headers["referrer-policy"]) == ("nosniff", "no-referrer")
    assert "TrustedHTML" in page.evaluate("try { document.body.innerHTML = '<b>' } catch (error) { error.message }")


@pytest.fixture
def other_site():
    class BlankPage(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(b"<!doctype html><body>")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), BlankPage) as site:
        threading.Thread(target=site.serve_forever).start()
        yield f"http://127.0.0.1:{site.server_port}/"
        site.shutdown()


def test_another_origin_can_neither_read_nor_change_even_with_the_token(server, page, other_site):
    attempts = """async ([url, token]) => {
        const headers = { Authorization: `Bearer ${token}` };
        const attempt = (path, options) => fetch(url + path, options).then(({ ok }) => ok, () => false);
        return [
            await attempt("admin/status"),
            await attempt("metrics"),
            await attempt("admin/tenants", { headers }),
            await attempt("admin/tenants/planted", { method: "PUT", headers }),
            await import(url + "console/format.js").then(() => true, () => false),
        ];
    }"""
    page.goto(other_site)
    assert page.evaluate(attempts, [server.url, server.token]) == [False] * 5
    assert server.admin("GET", "tenants") == {"tenants": []}

    page.evaluate(
        """src => new Promise(onload =>
            document.body.append(Object.assign(document.createElement("iframe"), { src, onload })))""",
        server.url,
    )
    assert page.frames[1].locator("#processes").count() == 0

    # A link does lead to the console, and from there the same attempts succeed.
    page.evaluate("url => { location = url }", server.url)
    expect(page.get_by_role("status")).to_have_text("Serving")
    assert page.evaluate(attempts, [server.url, server.token]) == [True] * 5


def test_off_loopback_the_page_needs_the_token(server):
    server.stop()
    server.start("0.0.0.0:0")
    for url in [server.url, f"{server.url}console/main.js"]:
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(url)
        with urllib.request.urlopen(urllib.request.Request(url, headers={"Authorization": f"Bearer {server.token}"})):
            pass
