"""The chat page, in Chromium. With SLUICE_SCREENSHOTS set to a folder, pictures of it are left there."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from encoders import TinyBert
from pictures import data_url, drawn_circles, drawn_word, encoded, noise, saved
from speaking import thought
from tiny import tiny_model

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=60_000)

MARKDOWN = r"""## Sorting

Use **`sorted`**, which is *stable*; see [the manual](https://docs.example/sort). A snake_case_name and 2 * 3 * 4.

```python
for name in sorted(names, key=len):
    print(f"<b>{name}</b>")
```

1. Pick a key
   - by **length, or *reversed* length**
2. Sort

| Method | Copies |
|---|---|
| `sorted` | yes |

It takes $O(n \log n)$ steps, whether it costs $5 or $6:

\[
\log_2 n! = \sum_{k=1}^{n} \log_2 k
\]

> Measure first.
"""
HOSTILE = (
    '<img src="x" onerror="document.title=1"><script>document.title=1</script> '
    "[a](javascript:document.title=1) ![b](https://pictures.example/b.png)"
)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or pytest.skip("chromium is not installed")
    with playwright.sync_playwright() as driver:
        # It can resolve no name, so it reaches nothing but the test's own server.
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        yield driver.chromium.launch(executable_path=chromium, args=flags, timeout=300_000)


@pytest.fixture
def visit(browser):
    """Opens a server's page, and checks in the end that it raised nothing and asked nothing of anyone else."""
    context = browser.new_context(viewport={"width": 1000, "height": 860})
    context.set_default_timeout(60_000)
    faults = []

    def open_page(server, script=None):
        page = context.new_page()
        if script:
            page.add_init_script(script)
        page.on("dialog", lambda dialog: dialog.accept("Renamed"))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("request", lambda request: server.url in request.url or faults.append(request.url))
        page.goto(server.url)
        expect(page).to_have_url(re.compile("#."))  # once it has read its storage
        return page

    yield open_page
    context.close()
    assert faults == []


def send(page, text):
    page.get_by_placeholder("Message").fill(text)
    page.keyboard.press("Enter")


def finished(page):
    expect(page.locator("#send")).to_be_visible()


def await_writes(page):
    """A read of the database waits for the writes before it."""
    page.evaluate("""() => new Promise((done) => {
      indexedDB.open("sluice").onsuccess = ({ target }) =>
        (target.result.transaction("messages").objectStore("messages").count().onsuccess = () => done());
    })""")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def questions(page):
    return page.locator(".user .content")


def titles(page):
    return page.locator("#conversations a > span")


def exported(page, button="Export all"):
    with page.expect_download() as download:
        press(page, button)
    return Path(download.value.path()).read_text()


def picture(page, name):
    if folder := os.environ.get("SLUICE_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def test_a_reply_is_shown_as_markdown_with_its_reasoning_folded(say, visit):
    page = visit(say(*thought("They want Python."), MARKDOWN))
    send(page, "How do I sort names by length?")
    reply = page.locator(".assistant .content")
    expect(reply.locator("blockquote")).to_have_text("Measure first.")
    finished(page)
    expect(reply.locator("h2")).to_have_text("Sorting")
    expect(reply.locator("p > strong > code")).to_have_text("sorted")
    expect(reply.locator("em")).to_have_text(["stable", "reversed"])
    expect(reply.locator("a")).to_have_attribute("href", "https://docs.example/sort")
    expect(reply.locator("ol > li")).to_have_count(2)
    expect(reply.locator("ol ul strong")).to_have_text("length, or reversed length")
    expect(reply.locator("td")).to_have_text(["sorted", "yes"])
    assert reply.locator("pre").text_content() == 'for name in sorted(names, key=len):\n    print(f"<b>{name}</b>")'
    expect(reply.locator("pre .hljs-keyword")).to_have_text(["for", "in"])
    expect(reply.locator(".katex annotation")).to_have_text([r"O(n \log n)", re.compile(r"\\sum_\{k=1\}")])
    expect(reply).to_contain_text("costs $5 or $6")
    assert page.evaluate("document.fonts.load('1em KaTeX_Main').then((fonts) => fonts.length)") > 0
    expect(page.locator(".figures")).to_have_text(re.compile(r"\d+ tokens · [\d.]+ tokens/s · 0 of \d+ prompt"))
    expect(page.locator("#status")).to_have_text(re.compile(r"Context: \d+ of 8,192 tokens"))
    expect(page.locator(".reasoning")).to_be_hidden()
    picture(page, "light")

    page.get_by_text("Reasoning", exact=True).first.click()
    expect(page.locator(".reasoning")).to_be_visible()
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
    picture(page, "dark")
    page.set_viewport_size({"width": 380, "height": 760})
    assert page.evaluate("document.documentElement.scrollWidth") == 380
    picture(page, "phone")
    expect(titles(page)).to_be_hidden()
    press(page, "Show or hide the list")
    picture(page, "phone-list")
    titles(page).click()
    expect(titles(page)).to_be_hidden()
    page.reload()
    expect(reply.locator("h2")).to_have_text("Sorting")


def test_what_a_model_or_a_user_writes_stays_text(say, visit):
    page = visit(say(*thought(HOSTILE), HOSTILE))
    send(page, HOSTILE)
    expect(page.locator(".assistant .content a")).to_have_text(["b"])
    finished(page)
    expect(page.locator(".assistant .content")).to_contain_text("<script>document.title=1</script>")
    assert page.locator("main img, main script").count() == 0
    page.get_by_label("Search").fill("<img")
    expect(page.locator("nav mark")).to_have_text("<img")
    assert page.locator("#conversations img").count() == 0
    assert page.title() == "sluice"


def test_markdown_drops_and_changes_no_text(say, visit):
    page = visit(say("a"))
    script = """async (text) => {
        const view = (await import("./markdown.js")).markdownView("");
        view.update(text);
        return view.node.textContent;
    }"""
    for text, shown in {
        "```make\nall:\n\tcc a.c\n```": "makeCopyall:\n\tcc a.c",
        "<div>\n**a** & `<b> &lt;` &copy;": "<div>a & <b> &lt; ©",
        "[^1]: note": "[^1]: note",
        "[INFO]: started": "[INFO]: started",
        "20~30 to 40~50, ~~no~~": "20~30 to 40~50, no",
        "| a | b |\n|-|-|\n| `x || y` | `z \\| w` |": "abx || yz | w",
        "| a | b |\n|-|-|\n| $P(A | B|C){$ | last |": "ab$P(A | B|C){$last",
        "| P ($) | T ($) |\n|-|-|\n| $$ | $$$ |": "P ($)T ($)$$$$$",
        "| a | b |\n|-|-|\n| `` ` `` | `c` |": "ab`c",
        "**$HOME** and **${PATH}**": "$HOME and ${PATH}",
        "**the $x^*{$** is": "the $x^*{$ is",
        "- [x] a\n  - b \\* <i>": "ab * <i>",
        "$\\nonsense{$ and [a](/b)": "$\\nonsense{$ and [a](/b)",
    }.items():
        assert page.evaluate(script, text) == shown
    assert page.evaluate(script.replace("textContent", "innerHTML"), "1. a\n\n   b\n\n   c").count("</p>") == 2
    assert page.evaluate(script, ">" * 5000 + " deep").endswith("deep")


def test_stop_retry_and_edit(say, visit):
    server = say("a" * 5000, token_us=20_000)
    page = visit(server)

    def stop_once_it_streams():
        expect(page.locator(".figures").last).to_contain_text("tokens/s")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".figures").last).to_contain_text("stopped")
        return server.wait_idle()["sluice_requests_total/cancelled"]

    send(page, "first")
    assert stop_once_it_streams() == 1
    page.get_by_role("button", name="Retry").click()
    assert stop_once_it_streams() == 2
    expect(page.locator(".figures")).to_have_text(re.compile(r" [1-9]\d* of \d+ prompt tokens cached"))
    send(page, "second")
    assert stop_once_it_streams() == 3

    page.get_by_role("button", name="Edit").first.click()
    page.get_by_label("Edited message").fill("changed")
    with page.expect_request("**/chat/completions") as sent:
        page.get_by_role("button", name="Save").click()
    assert sent.value.post_data_json["messages"] == [{"role": "user", "content": "changed"}]
    expect(page.locator("article")).to_have_count(2)
    assert stop_once_it_streams() == 4

    # Nothing of all that is gone.
    page.reload()
    expect(questions(page)).to_have_text(["changed"])
    press(page, "Previous version")
    expect(questions(page)).to_have_text(["first", "second"])
    expect(page.locator(".versions:visible")).to_have_text(["1 / 2", "2 / 2"])
    press(page, "Previous version")
    expect(questions(page)).to_have_text(["first"])
    page.keyboard.press("Enter")  # the focus is on the one arrow that leads anywhere
    expect(questions(page)).to_have_text(["first", "second"])


def test_conversations_are_listed_searched_exported_and_deleted(say, visit, tmp_path):
    page = visit(say("Noted."))
    for text in ("Pears are green", "Plums are blue"):
        press(page, "New chat")
        send(page, text)
        expect(page.locator(".assistant .content")).to_have_text("Noted.")
        finished(page)
    page.get_by_placeholder("Message").fill("half a thought")
    press(page, "Edit")
    page.get_by_label("Edited message").fill("Figs")
    page.reload()
    press(page, "Save")
    expect(titles(page)).to_have_text(["Plums are blue", "Pears are green"])
    finished(page)
    titles(page).last.click()
    expect(page.get_by_placeholder("Message")).to_have_value("")
    press(page, "Rename")
    expect(titles(page)).to_have_text(["Plums are blue", "Renamed"])
    assert exported(page, "Export as Markdown") == "# Renamed\n\n## You\n\nPears are green\n\n## scripted\n\nNoted.\n"

    page.get_by_label("Search").fill("ARE blue")
    expect(page.locator("nav mark")).to_have_text(["are blue"])
    page.locator("nav mark").click()
    expect(questions(page)).to_have_text(["Plums are blue"])  # the branch that was found, not the newest
    expect(page.get_by_placeholder("Message")).to_have_value("half a thought")
    picture(page, "search")

    backup = exported(page)
    press(page, "Delete")
    expect(page.locator("article")).to_have_count(0)
    await_writes(page)
    page.reload()
    expect(titles(page)).to_have_text(["Renamed"])
    picture(page, "empty")
    file = tmp_path / "backup.json"
    file.write_text(backup.replace('"parent": null', '"parent": "gone"', 1))
    page.locator("#import-file").set_input_files(file)
    expect(page.locator("#notices")).to_contain_text("backup.json was not imported: it has a damaged message")
    file.write_text(backup, encoding="utf-16")
    page.locator("#import-file").set_input_files(file)
    expect(page.locator("#notices")).to_contain_text("Added 4 messages")
    page.reload()
    expect(titles(page)).to_have_count(2)
    assert json.loads(exported(page)) == json.loads(backup)


def test_a_reload_in_mid_reply_keeps_it_and_it_can_be_continued(say, visit):
    server = say("a" * 5000, token_us=20_000)
    page = visit(server)
    send(page, "go")
    reply = page.locator(".assistant .content")
    expect(reply).to_contain_text("a" * 20)
    seen = reply.inner_text()
    page.reload()
    expect(page.locator(".figures")).to_contain_text(re.compile("unfinished|interrupted"))
    kept = reply.inner_text()
    assert kept.startswith(seen)
    with page.expect_request("**/chat/completions") as sent:
        press(page, "Continue")
    assert sent.value.post_data_json["messages"][-1]["content"] == kept
    # A reply goes on behind another conversation.
    press(page, "New chat")
    finished(page)
    titles(page).click()
    expect(reply).to_contain_text(kept + "a" * 20)
    press(page, "Stop")
    server.wait_idle()


def test_the_page_follows_a_reply_that_typesetting_makes_taller(say, visit):
    page = visit(say("$$\\sum_0^n \\frac{a}{b}$$\n\n" * 20 + "The end", token_us=1000))
    send(page, "go")
    expect(page.locator(".katex")).to_have_count(20)
    expect(page.get_by_text("The end")).to_be_in_viewport()


def test_two_tabs_overwrite_nothing(say, visit):
    server = say("Noted.")
    one, two = visit(server), visit(server)
    for page, text in ((one, "left"), (two, "right")):
        send(page, text)
        expect(page.locator(".assistant .content")).to_have_text("Noted.")
    for page in (one, two):
        expect(titles(page)).to_have_text(["right", "left"])
    titles(two).last.click()
    expect(questions(two)).to_have_text(["left"])
    for page, text in ((one, "from one"), (two, "from two")):
        expect(questions(page)).to_have_text(["left"])
        press(page, "Edit")
        page.get_by_label("Edited message").fill(text)
        press(page, "Save")
    for page, label in ((one, "Temperature"), (two, "Top-k")):
        press(page, "Settings")
        page.get_by_label(label).fill("1")
        expect(two.get_by_label("Temperature")).to_have_value("1")
    expect(one.get_by_label("Top-k")).to_have_value("1")
    for page, text in ((one, "from one"), (two, "from two")):
        page.reload()
        expect(questions(page)).to_have_text([text])
        expect(page.locator(".versions:visible")).to_contain_text("/ 3")
        expect(page.get_by_label("Temperature")).to_have_value("1")


def test_a_follow_up_from_another_tab_shows_the_reply_as_the_model_saw_it(say, visit):
    server = say("a" * 5000, token_us=20_000)
    one = visit(server)
    send(one, "go")
    expect(one.locator(".assistant .content")).to_contain_text("a" * 20)
    two = visit(server)
    expect(two.locator(".assistant .content")).to_contain_text("a" * 20)
    with two.expect_request("**/chat/completions") as sent:
        send(two, "and then?")
    seen = sent.value.post_data_json["messages"][1]["content"]
    expect(one.locator(".assistant .content")).to_contain_text(seen + "a" * 40)
    expect(two.locator(".assistant .content").first).to_have_text(seen)
    for page in (one, two):
        press(page, "Stop")


def test_a_conversation_stays_deleted_though_another_tab_was_writing_to_it(say, visit):
    server = say("a" * 5000, token_us=20_000)
    one = visit(server)
    send(one, "go")
    expect(one.locator(".assistant .content")).to_contain_text("a" * 20)
    one.get_by_placeholder("Message").fill("half a thought")
    # Its question takes a while, in which it hears nothing.
    two = visit(server, "confirm = () => { for (const end = Date.now() + 700; Date.now() < end; ); return true; }")
    press(two, "Delete")
    expect(one.locator("article")).to_have_count(0)
    server.wait_idle()
    assert json.loads(exported(two))["conversations"] == []
    await_writes(one)
    one.reload()
    expect(one.get_by_placeholder("Message")).to_have_value("half a thought")
    assert json.loads(exported(one))["conversations"] == []


def test_a_message_waits_for_its_file_and_an_edit_remembers_its_removal(say, visit):
    slow = """const read = Blob.prototype.arrayBuffer;
    Blob.prototype.arrayBuffer = async function () {
      await new Promise((done) => setTimeout(done, 500));
      return read.call(this);
    };"""
    page = visit(say("Noted."), slow)
    with page.expect_request("**/chat/completions") as sent:
        page.locator("#files").set_input_files({"name": "a.txt", "mimeType": "text/plain", "buffer": b"secret"})
        send(page, "look")
    assert "secret" in sent.value.post_data
    expect(page.locator(".assistant .content")).to_have_text("Noted.")
    press(page, "Edit")
    page.locator(".user .chip button").click()
    page.reload()
    with page.expect_request("**/chat/completions") as sent:
        press(page, "Save")
    assert sent.value.post_data_json["messages"] == [{"role": "user", "content": "look"}]


def test_an_edit_stops_the_reply_that_it_replaces(say, visit):
    page = visit(say("a" * 5000, token_us=100_000, parallel=1))
    send(page, "go")
    expect(page.locator(".assistant .content")).to_contain_text("a")
    press(page, "Edit")
    page.get_by_label("Edited message").fill("again")
    press(page, "Save")
    expect(questions(page)).to_have_text(["again"])
    expect(page.locator(".assistant .content")).to_contain_text("a")
    press(page, "Stop")


def test_long_numbers_tabs_and_runs_of_marks_are_shown_whole(say, visit):
    page = visit(say("1984.\n\nThen:\n\n- ```make\n  \tcc\n  ```\n\n" + "*a " * 1100))
    send(page, "go")
    expect(page.locator(".content > p").last).to_have_text("*a " * 1100)
    assert page.locator(".content pre").text_content() == "\tcc"
    room, needed = page.locator(".content ol").evaluate("""(list) => {
      const style = getComputedStyle(list);
      const pen = Object.assign(new OffscreenCanvas(1, 1).getContext("2d"), { font: style.font });
      return [parseFloat(style.paddingLeft), pen.measureText("1984. ").width];
    }""")
    assert room >= needed


def test_the_storage_of_version_1_opens_whole(say, visit):
    timings = {"predicted_n": 7, "predicted_per_second": 12.5, "cache_n": 1, "prompt_n": 9}
    messages = [
        {"role": "user", "content": "Où est-ce ?"},
        {"role": "assistant", "content": "**Ici**", "reasoning": "Hm.", "timings": timings, "ending": "stopped"},
        {"role": "user", "content": "Et puis ?"},
        {"role": "assistant", "content": "", "reasoning": "", "error": "the connection was lost"},
    ]
    settings = {"system": "Be brief.", "temperature": "0.3", "top_k": "", "key": "", "theme": "dark"}
    stored = {"sluice.messages": json.dumps(messages), "sluice.settings": json.dumps(settings)}
    server = say("Là.")
    page = visit(server)
    for _ in range(2):  # as when two tabs migrate at once
        page.evaluate("(stored) => Object.assign(localStorage, stored)", stored)
        page.goto(server.url)
        expect(questions(page)).to_have_text(["Où est-ce ?", "Et puis ?"])
    assert page.evaluate("localStorage.getItem('sluice.messages')") is None
    page.reload()
    expect(page.locator(".figures").first).to_contain_text("7 tokens · 12.5 tokens/s · 1 of 10")
    [conversation] = json.loads(exported(page))["conversations"]
    assert all(old.items() <= new.items() for old, new in zip(messages, conversation["messages"], strict=True))
    with page.expect_request("**/chat/completions") as sent:
        press(page, "Retry")
    body = sent.value.post_data_json
    assert [message["content"] for message in body["messages"]] == ["Be brief.", "Où est-ce ?", "**Ici**", "Et puis ?"]
    assert (body["temperature"], page.locator("html").get_attribute("data-theme")) == (0.3, "dark")


def test_a_browser_that_cannot_save_says_so_and_keeps_version_1(say, visit):
    full = """IDBObjectStore.prototype.put = () => { throw new DOMException("", "QuotaExceededError"); };
              localStorage["sluice.messages"] ??= '[{"role": "user", "content": "old"}]';"""
    page = visit(say("Noted."), full)
    expect(page.locator("#notices")).to_contain_text("not saving (QuotaExceededError)")
    send(page, "new")
    expect(page.locator(".assistant .content")).to_have_text("Noted.")
    assert page.evaluate("localStorage['sluice.messages']")
    finished(page)
    page.reload()
    expect(questions(page)).to_have_text(["old", "new"])


def test_text_files_are_attached_and_others_refused(say, visit):
    page = visit(say("Read."))
    text = "é\n```\ncode\n```\n"
    files = {
        "a.md": text.encode(),
        "b.md": text.replace("\n", "\r\n").encode("utf-16"),
        "c.png": b"\x89PNG\r\n\x1a\n\0",
        "d.gif": b"GIF89a\0",
    }
    page.locator("#files").set_input_files([{"name": n, "mimeType": "", "buffer": b} for n, b in files.items()])
    expect(page.locator("#notices")).to_contain_text(re.compile("c.png is a damaged image.*d.gif is not text"))
    expect(page.locator("#attachments .chip")).to_have_text(["a.md", "b.md"])
    picture(page, "attachments")
    page.reload()
    expect(page.locator("#attachments .chip")).to_have_count(2)
    with page.expect_request("**/chat/completions") as sent:
        send(page, "Compare")
    content = f"File: a.md\n````\n{text}````\n\nFile: b.md\n````\n{text}````\n\nCompare"
    assert sent.value.post_data_json["messages"] == [{"role": "user", "content": content}]
    page.locator(".attachment summary").last.click()
    assert page.locator(".attachment pre").text_content() == text

    finished(page)
    press(page, "Edit")
    press(page, "Remove a.md")
    picture(page, "editing")
    with page.expect_request("**/chat/completions") as sent:
        press(page, "Save")
    assert sent.value.post_data_json["messages"][0]["content"] == content[content.index("File: b.md") :]
    press(page, "Previous version")
    expect(page.locator(".attachment summary")).to_have_text(["a.md", "b.md"])


def hand_over(page, event, file, name):
    """As a browser's "Copy image" or a file manager would."""
    script = """([event, name, text]) => {
        const data = new DataTransfer();
        data.items.add(new File([Uint8Array.from(atob(text), (letter) => letter.charCodeAt())], name));
        data.setData("text/html", "<img>");
        const kind = event === "paste" ? ClipboardEvent : DragEvent;
        const options = { clipboardData: data, dataTransfer: data, bubbles: true, cancelable: true };
        document.querySelector("#prompt").dispatchEvent(new kind(event, options));
    }"""
    page.evaluate(script, [event, name, encoded(file)])


def test_images_are_pasted_dropped_and_kept(serve, seeing_model, visit):
    page = visit(serve("--temp", 0, "-n", 24, "-c", 2048, "--image-max-tokens", 64, model=seeing_model))
    word = saved(drawn_word("HELLO"))
    hand_over(page, "paste", word, "image.png")
    expect(page.locator("#attachments img")).to_have_count(1)
    with page.expect_request("**/chat/completions") as sent:
        send(page, "What word is written in the image?")
    image, text = sent.value.post_data_json["messages"][0]["content"]
    assert (image["image_url"]["url"], text["type"]) == (data_url(word), "text")
    expect(page.locator(".assistant .content")).to_contain_text("hello", ignore_case=True)
    expect(page.locator("#send")).to_be_visible()

    hand_over(page, "drop", saved(drawn_circles(3, "blue"), "WEBP"), "circles")
    expect(page.locator("#attachments img")).to_have_attribute("src", re.compile("^data:image/webp"))
    page.reload()
    expect(page.locator(".picture img")).to_have_js_property("naturalWidth", 800)
    expect(page.locator("#attachments img")).to_have_count(1)
    picture(page, "images")


def test_a_large_image_is_redrawn_and_a_blind_model_is_sent_none(say, visit):
    page = visit(say("Hm."))
    expect(page.locator("#status")).to_contain_text("Context")
    page.locator("#files").set_input_files({"name": "a.png", "mimeType": "", "buffer": saved(noise(5000, 300))})
    expect(page.locator("#attachments img")).to_have_js_property("naturalWidth", 4096)
    send(page, "Look")
    expect(page.locator("#notices")).to_contain_text("cannot see images")
    expect(page.locator("#prompt")).to_have_value("Look")


def test_the_picker_loads_a_model_only_for_a_message(start, binary, device, visit, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    for name in ("a", "b"):
        tiny_model().write(tmp_path / f"{name}.gguf")
    TinyBert().gguf().write(tmp_path / "0-embedder.gguf")
    server = start(binary, "serve", "--models-dir", tmp_path, "--device", device, "-t", 1, "--port", 0, "-n", 4)
    server.json("/v1/embeddings", {"model": "0-embedder", "input": "a"})
    page = visit(server)
    expect(page.get_by_label("Model")).to_have_value("a")
    page.get_by_label("Model").select_option("b")
    page.reload()
    expect(page.locator("#model")).to_contain_text("loads with your next message")
    send(page, "hi")
    expect(page.locator(".figures")).to_contain_text(re.compile(r"^b · \d tokens"))
    expect(page.locator("#status")).to_contain_text("Context")
    assert [model["status"]["value"] for model in server.json("/v1/models")["data"]] == ["loaded", "unloaded", "loaded"]


def test_settings_reach_the_request(serve, visit):
    page = visit(serve("--api-key", "made-up"))
    send(page, "hi")
    expect(page.get_by_role("alert")).to_contain_text("needs an API key")
    page.get_by_role("button", name="Settings").click()
    for label, value in {
        "API key": "made-up",
        "System prompt": "Be brief.",
        "Temperature": "0",
        "Longest": "3",
    }.items():
        page.get_by_label(label).fill(value)
    page.get_by_label("Theme").select_option("dark")
    picture(page, "settings")
    page.get_by_role("button", name="Done").click()
    expect(page.locator("#model")).to_contain_text("tiny on")
    with page.expect_request("**/chat/completions") as sent:
        page.get_by_role("button", name="Retry").click()
    body = sent.value.post_data_json
    assert (body["temperature"], body["max_tokens"], body["messages"][0]["content"]) == (0, 3, "Be brief.")
    expect(page.locator(".figures")).to_contain_text("3 tokens")
    assert page.evaluate("getComputedStyle(document.documentElement).colorScheme") == "dark"
