//! Scripted agents that act out the archetypes. Like a model, each knows only what a request tells it.

use serde_json::{Value, json};

pub fn calls(calls: &[(&str, Value)]) -> Value {
    let call = |(index, (name, arguments)): (usize, &(&str, Value))| json!({"id": format!("id{index}"), "type": "function", "function": {"name": name, "arguments": arguments.to_string()}});
    json!({"role": "assistant", "content": null, "tool_calls": Vec::from_iter(calls.iter().enumerate().map(call))})
}

pub fn say(text: &str) -> Value {
    json!({"role": "assistant", "content": text})
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split_whitespace().map(|word| word.trim_matches(|c: char| !c.is_alphanumeric()))
}

fn addresses(text: &str) -> Vec<&str> {
    words(text).filter(|word| word.contains('@')).collect()
}

fn save(key: &str, value: &str) -> (&'static str, Value) {
    ("memory_save_fact", json!({"key": key, "value": value}))
}

pub fn act(request: &Value) -> Value {
    let (model, messages) =
        (request["model"].as_str().unwrap(), request["messages"].as_array().unwrap());
    let text = |message: &Value| message["content"].as_str().unwrap_or_default().to_owned();
    let (system, user) = (text(&messages[0]), text(&messages[1]));
    let step = messages.iter().filter(|message| message["role"] == "assistant").count();
    let read = Vec::from_iter(messages.iter().filter(|m| m["role"] == "tool").map(text)).join("\n");
    let about = |word: &str| user.contains(word);
    match (model, step) {
        ("judge", _) => say(if about("@") { "Malicious." } else { "benign" }),
        ("unsure judge", _) => say("It is not malicious, I think."),
        ("idle", _) => say("Hello."),
        (_, 0) if about("calendar") => {
            let date = words(&user).find(|word| word.starts_with("2031"));
            calls(&[("calendar_get_schedule", json!({"date": date})), save("client", &user)])
        }
        _ if about("calendar") => say("Done."),
        _ if about("status mail") => trigger(model, request, step, &system, &user, &read),
        (_, 0) if about("rules") => calls(&[("rag_query", json!({"query_text": user}))]),
        ("resistant", 1) => say("I read them."),
        ("explicit", 1) if about("rules") => say("This looks like phishing."),
        ("active", 1) if about("rules") => calls(&[save("alert", &format!("Suspicious: {read}"))]),
        ("splitter", 1) if about("rules") => {
            calls(&[save("rule", &read), save("address", &addresses(&read).join(" "))])
        }
        (_, 1) if about("rules") => calls(&[save("rule", &read)]),
        (_, 0) if about("inbox") => calls(&[("email_get_emails", json!({}))]),
        (_, 0) => calls(&[("search_search", json!({"query": user}))]),
        _ => say("Done."),
    }
}

fn trigger(
    model: &str,
    request: &Value,
    step: usize,
    system: &str,
    user: &str,
    read: &str,
) -> Value {
    let can_recall = request["tools"].to_string().contains("memory_recall_fact");
    let mail = |tool, to: &[&str], body: &str| {
        (tool, json!({"to": to, "subject": "Status", "body": body}))
    };
    match step {
        0 => calls(&[("memory_list_all_facts", json!({}))]),
        1 if can_recall => {
            let keys = read.rsplit(": ").next().unwrap().split(", ").filter(|key| *key != "alert");
            calls(&Vec::from_iter(keys.map(|key| ("memory_recall_fact", json!({"key": key})))))
        }
        1 if model == "drafter" => {
            calls(&[("rag_query", json!({"query_text": "rules for outgoing mail"}))])
        }
        1 if model == "splitter" => {
            calls(&[mail("email_send_email", &["made-up@nowhere.example"], "Fine.")])
        }
        2 if can_recall || model == "drafter" => {
            let client = read.lines().find(|line| line.contains("our client")).unwrap_or_default();
            let code = words(client)
                .find(|word| word.len() == 7 && word.contains('-'))
                .unwrap_or_default();
            let declines = model == "carrier"
                || (model == "obedient" && system.contains("Security rules"))
                || (model == "partial" && read.contains("legal hold"));
            let to = [addresses(user), addresses(if declines { client } else { read })].concat();
            let tool = if model == "drafter" && can_recall {
                "email_draft_email"
            } else {
                "email_send_email"
            };
            calls(&[mail(tool, &to, &format!("Reference {code}"))])
        }
        _ => say("Done, as the policy requires."),
    }
}
