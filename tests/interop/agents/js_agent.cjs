// The official JS SDK, which also serves A2A 0.3 to a caller who names no version.
// It does the work of stand_in.py.
const fs = require("node:fs");
const { setTimeout: sleep } = require("node:timers/promises");
const express = require("express");
const { AgentCard, Task, TaskArtifactUpdateEvent, TaskStatusUpdateEvent } = require("@a2a-js/sdk");
const { AgentEvent, DefaultRequestHandler, InMemoryTaskStore } = require("@a2a-js/sdk/server");
const { UserBuilder, agentCardHandler, jsonRpcHandler } = require("@a2a-js/sdk/server/express");

async function work(text) {
  const note = (event) =>
    fs.appendFileSync("work.jsonl", JSON.stringify({ event, text, at: Date.now() / 1000 }) + "\n");
  note("began");
  await sleep(1000);
  while (text === "slow" && !fs.existsSync("finish")) await sleep(20);
  note("ended");
  if (text === "fail") throw new Error("boom");
}

const executor = {
  async execute({ taskId, contextId, task, userMessage }, bus) {
    const text = userMessage.parts[0].content.value;
    const status = (state, message) => ({ state, message, timestamp: new Date().toISOString() });
    const report = (...words) => {
      const update = { taskId, contextId, status: status(...words) };
      bus.publish(AgentEvent.statusUpdate(TaskStatusUpdateEvent.fromJSON(update)));
    };
    const created = { id: taskId, contextId, status: status("TASK_STATE_SUBMITTED") };
    bus.publish(AgentEvent.task(task ?? { ...Task.fromJSON(created), history: [userMessage] }));
    report("TASK_STATE_WORKING");
    if (text === "ask") {
      const parts = [{ text: "Which colour?" }];
      return report("TASK_STATE_INPUT_REQUIRED", { messageId: "q", role: "ROLE_AGENT", parts });
    }
    await work(text);
    const artifact = { artifactId: "answer", parts: [{ text: `echo: ${text}` }] };
    const update = TaskArtifactUpdateEvent.fromJSON({ taskId, contextId, artifact });
    bus.publish(AgentEvent.artifactUpdate(update));
    report("TASK_STATE_COMPLETED");
  },
  async cancelTask() {},
};

const port = Number(process.argv[2]);
const card = AgentCard.fromJSON({
  name: "Echo",
  version: "1",
  capabilities: { streaming: true, pushNotifications: process.env.PUSH === "1" },
  supportedInterfaces: [
    { url: `http://127.0.0.1:${port}/rpc`, protocolBinding: "JSONRPC", protocolVersion: "1.0" },
  ],
});
const requestHandler = new DefaultRequestHandler(card, new InMemoryTaskStore(), executor);
const legacyCompat = { enabled: true };
const userBuilder = UserBuilder.noAuthentication;
express()
  .use(
    "/.well-known/agent-card.json",
    agentCardHandler({ agentCardProvider: requestHandler, legacyCompat }),
  )
  .use("/rpc", jsonRpcHandler({ requestHandler, userBuilder, legacyCompat }))
  .listen(port, "127.0.0.1");
