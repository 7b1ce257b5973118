//! The support service in examples/support, killed at random and changed while its tickets are open.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::{join, join_all};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use reqwest::{Client, Method, StatusCode};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::support::{
    Project, RHIZO,
    model_server::{ModelServer, answer},
    service::Lasting,
};

const TICKETS: u64 = 24;

/// Acts once for each idempotency key, and refuses a key that comes again with another request.
#[derive(Default)]
struct Bank {
    keys: BTreeMap<String, (String, Value)>,
    /// What has been done for each order.
    done: BTreeMap<String, Vec<(String, Value)>>,
    requests: u64,
    repeats: u64,
    refusals: u64,
}

impl Bank {
    fn respond(&mut self, head: &str, body: &Value) -> String {
        let reply = |status: u16, text: &str| {
            format!("HTTP/1.1 {status} -\r\ncontent-length: {}\r\nconnection: close\r\n\r\n{text}", text.len())
        };
        let Some(key) = head.lines().find_map(|line| line.strip_prefix("idempotency-key: ")) else {
            return reply(400, "no key");
        };
        let request = (head.split([' ', '/']).nth(3).unwrap().to_owned(), body.clone());
        match self.keys.insert(key.into(), request.clone()) {
            None => self.done.entry(body["order"].as_str().unwrap().into()).or_default().push(request),
            Some(first) if first == request => self.repeats += 1,
            Some(_) => {
                self.refusals += 1;
                return reply(422, "the key was used for another request");
            }
        }
        // The money has moved, and the answer is slow or lost.
        self.requests += 1;
        std::thread::sleep(Duration::from_millis(15));
        if self.requests.is_multiple_of(5) { reply(503, "try again") } else { reply(200, key) }
    }
}

struct Shop {
    project: Project,
    model: ModelServer,
    bank: ModelServer,
    books: Arc<Mutex<Bank>>,
    client: Client,
    service: Mutex<Option<(Lasting, String)>>,
}

impl Shop {
    fn new() -> Self {
        #[expect(deprecated, reason = "ring lacks post-quantum key exchange, and builds without cmake")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let books = Arc::<Mutex<Bank>>::default();
        let kept = books.clone();
        let model = ModelServer::with(|request| {
            let messages = request["messages"].as_array().unwrap();
            match messages[0]["content"].as_str().unwrap().contains("`planner`") {
                true => answer(r#"{"cents": 100}"#),
                false => {
                    answer(&format!("That is message {}", messages.iter().filter(|it| it["role"] == "user").count()))
                }
            }
        });
        let bank = ModelServer::with_head(move |head, body| kept.lock().unwrap().respond(head, body));
        let client = Client::builder().no_proxy().build().unwrap();
        Self { project: Project::new(), model, bank, books, client, service: Mutex::default() }
    }

    /// Kills the service, if it is running, and starts this version.
    fn restart(&self, version: &str) {
        let program = Path::new(RHIZO).with_file_name("examples/support");
        assert!(program.exists(), "the example is not built: run a plain `cargo test`, or `cargo test --examples`");
        let mut service = self.service.lock().unwrap();
        *service = None;
        let mut command = self.project.program(program.to_str().unwrap(), &[]);
        command.envs([("MODEL", "lmstudio/m"), ("LM_STUDIO_BASE_URL", &self.model.url), ("BANK_URL", &self.bank.url)]);
        command.envs([("STATE_DIR", "state"), ("ADDRESS", "127.0.0.1:0"), ("VERSION", version)]);
        let mut running = Lasting(command.spawn().unwrap());
        let url = running.first_line();
        *service = Some((running, url));
    }

    /// Repeats a request until a service lives to answer it.
    async fn ask(&self, method: Method, path: &str, body: Value) -> (StatusCode, String) {
        loop {
            let url = format!("{}{path}", self.service.lock().unwrap().as_ref().unwrap().1);
            let request = self.client.request(method.clone(), url);
            let request =
                if let Some(text) = body.as_str() { request.body(text.to_owned()) } else { request.json(&body) };
            if let Ok(response) = request.send().await
                && let (status, Ok(text)) = (response.status(), response.text().await)
            {
                return (status, text);
            }
            sleep(Duration::from_millis(10)).await;
        }
    }

    async fn get(&self, path: &str) -> Value {
        serde_json::from_str(&self.ask(Method::GET, path, Value::Null).await.1).unwrap()
    }

    /// Opens a ticket, approves its hold, and then sends its parcel or, for each fourth, cancels it.
    async fn see_through(&self, number: u64) -> Value {
        let pause = || sleep(Duration::from_millis(50));
        sleep(Duration::from_millis(150 * number)).await;
        let path = format!("/tickets/t{number}");
        let order = format!("o{number}");
        let ticket = json!({ "customer": format!("c{}", number % 2), "order": order, "complaint": "It is broken" });
        assert_eq!(self.ask(Method::PUT, &path, ticket).await.0, 200);
        while !self.books.lock().unwrap().done.contains_key(&order) {
            if let Some(asked) =
                self.get("/approvals").await.as_array().unwrap().iter().find(|it| it["input"]["order"] == order)
            {
                self.ask(Method::POST, &format!("/approvals/{}", asked["id"].as_str().unwrap()), Value::Null).await;
            }
            pause().await;
        }
        sleep(Duration::from_millis(400 * (number % 3))).await;
        if number % 4 == 3 {
            assert_eq!(self.ask(Method::DELETE, &path, Value::Null).await.0, 200);
        } else {
            for _ in ["once", "again"] {
                assert_eq!(self.ask(Method::POST, &format!("{path}/parcel"), "Leeds".into()).await.0, 200);
            }
        }
        while self.get(&path).await["outcome"] == "open" {
            pause().await;
        }
        self.get(&path).await
    }
}

#[tokio::test]
async fn each_refund_is_paid_exactly_once_under_kills_and_a_changed_handler() {
    let shop = Shop::new();
    shop.restart("1");
    let mut random =
        ChaCha8Rng::seed_from_u64(std::env::var("RHIZO_TEST_SEED").map_or(18, |seed| seed.parse().unwrap()));
    let mut kill = async |times: u32, version: &str| {
        for _ in 0..times {
            sleep(Duration::from_millis(random.random_range(20..400))).await;
            shop.restart(version);
        }
    };
    // Whatever the machine's speed, the first version makes a hold, and the second gets the last ticket.
    let killing = async {
        kill(10, "1").await;
        while shop.books.lock().unwrap().done.is_empty() {
            sleep(Duration::from_millis(10)).await;
        }
        kill(1, "2").await;
        join(shop.see_through(TICKETS - 1), kill(13, "2")).await.0
    };
    let tickets = join_all((0..TICKETS - 1).map(|number| shop.see_through(number)));
    // The limit only keeps a broken build from hanging.
    let (mut reports, last) = timeout(Duration::from_secs(240), join(tickets, killing)).await.unwrap();
    reports.push(last);

    let books = shop.books.lock().unwrap();
    for (number, report) in reports.iter().enumerate() {
        let done: Vec<&str> = books.done[&format!("o{number}")].iter().map(|(action, _)| action.as_str()).collect();
        if number % 4 == 3 {
            assert_eq!((done, &report["outcome"]), (vec!["hold", "void"], &json!("cancelled")), "{report}");
            assert_eq!(
                report["compensations"],
                json!([{ "operation": "bank.void", "outcome": "completed", "error": null }])
            );
        } else {
            assert_eq!((done, &report["result"]["parcel"]), (vec!["hold", "refund"], &json!("Leeds")), "{report}");
        }
    }
    let has_memo = |(_, payment): &(String, Value)| payment["memo"].is_string();
    let holds = || books.done.values().map(|done| &done[0]);
    assert!(holds().any(has_memo) && !holds().all(has_memo), "both versions must have had work");
    assert_eq!((books.refusals, books.repeats > 0), (0, true));
    let refunded = |customer| {
        shop.project.report(&["--state", "state", "sessions", "show", "accounts", customer, "--from", "tickets"])
    };
    assert_eq!([&refunded("c0")["state"]["refunded"], &refunded("c1")["state"]["refunded"]], [1200, 600]);
    shop.project.rhizo(&["--state", "state", "audit", "verify"]).exits(0);
}

#[tokio::test]
async fn each_customer_has_a_streamed_chat_that_outlasts_a_kill() {
    let shop = Shop::new();
    let say = async |customer: &str| {
        let (_, events) = shop.ask(Method::POST, &format!("/chat/{customer}"), "Hello".into()).await;
        let pieces =
            events.lines().filter_map(|line| serde_json::from_str::<String>(line.strip_prefix("data: ")?).ok());
        pieces.collect::<String>()
    };
    shop.restart("1");
    assert_eq!([say("ann").await, say("bob").await], ["That is message 1", "That is message 1"]);
    shop.restart("2");
    let mut replies = join_all([say("ann"), say("ann")]).await;
    replies.sort();
    assert_eq!(replies, ["That is message 2", "That is message 3"]);
}
